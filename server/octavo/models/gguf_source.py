"""A model's GGUF files: which of a folder's or repository's are meant, and reading them."""

import contextlib
import glob
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import huggingface_hub

from octavo.diagnostics.errors import OctavoError
from octavo.models.source import Source, reading, using_hub

USUAL_TAG = "Q4_K_M"  # as llama.cpp and Ollama choose

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_NO_MODEL = re.compile(r"(^|/)(\._|imatrix)|mmproj|\.imatrix\.gguf$", re.IGNORECASE)


@dataclass(frozen=True)
class GgufSource(Source):
    parts: tuple[str, ...] = ()  # the files' names under `folder`

    def identity(self) -> object:
        return super().identity(), self.parts

    @property
    def label(self) -> str:
        return self._label_of(self.parts[0])

    def check_served_by(self, backend: str) -> None:
        if backend != "cpu":
            raise OctavoError(
                f"{self.label} is a GGUF file, which only the cpu back end reads. "
                f"For {backend}, give the model that it was made from."
            )

    def fetch_weights(self, only_text: bool = False) -> list[Path]:
        self.check_unchanged()
        if missing := [part for part in self.parts if not (self.folder / part).exists()]:
            self.fetch([*map(glob.escape, missing)])
        return self._weight_files()

    @contextlib.contextmanager
    def open(self, part: str) -> Iterator[IO[bytes]]:
        """Of a file that is not downloaded yet, only what is read is fetched."""
        if not self.on_hub or (self.folder / part).exists():
            with reading(self.folder / part), (self.folder / part).open("rb") as file:
                yield file
            return
        revision, hub = self.folder.name, huggingface_hub.HfFileSystem()
        with (
            using_hub(self.repository, revision),
            hub.open(f"{self.repository}/{part}", "rb", revision=revision) as file,
            reading(Path(self._label_of(part))),
        ):
            yield file

    def _label_of(self, part: str) -> str:
        return f"{self.repository if self.on_hub else self.folder}/{part}"

    def _weight_files(self, only_text: bool = False) -> list[Path]:
        return [self.folder / part for part in self.parts]

    def _names_to_stamp(self) -> set[str]:
        return set(self.parts)


def parts_of(name: str) -> tuple[str, ...]:
    """Of the model that a file belongs to."""
    if not (numbered := _PART.search(name)) or not (count := int(numbered[2])):
        return (name,)
    return tuple(_PART.sub(f"-{n + 1:05}-of-{count:05}", name) for n in range(count))


def gguf_files_in(folder: Path) -> list[str]:
    """Repositories keep the parts of a large file in a folder of their own."""
    return [str(p.relative_to(folder)) for x in ("*.gguf", "*/*.gguf") for p in folder.glob(x)]


def matching(files: Iterable[str], tag: str | None) -> list[str]:
    """The first file of each model that has `tag` as its name, or as a word of that."""
    firsts = sorted({parts_of(name)[0] for name in files if name.endswith(".gguf")})
    if named := [name for name in firsts if tag in (name, Path(name).name)]:
        return named
    word = re.compile(rf"(^|[-._/]){re.escape(tag)}[-./]" if tag else "", re.IGNORECASE)
    # A projector that is alone is opened, so that it is named for what it is.
    models = [name for name in firsts if not _NO_MODEL.search(name)] or firsts
    return [name for name in models if word.search(name)]


def choose(name: str, files: list[str], tag: str | None) -> tuple[str, ...]:
    """The parts of the one model that is meant."""
    found = matching(files, tag)
    if not tag and len(found) > 1:
        found = matching(files, USUAL_TAG) or found
    if len(found) > 1:
        raise OctavoError(f"{name} has several GGUF files. Name one: {_listed(name, found)}.")
    if not found:
        others = matching(files, None)
        choices = f" for {tag}. It has {_listed(name, others)}" if others else ""
        raise OctavoError(f"{name} has no GGUF file{choices}.")
    return parts_of(found[0])


def _listed(name: str, files: list[str]) -> str:
    return ", ".join([f"{name}:{files[0]}", *files[1:]])
