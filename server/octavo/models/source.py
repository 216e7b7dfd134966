"""A model's original files: a folder, or a snapshot of a Hugging Face repository."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import xxhash
from huggingface_hub import errors
from safetensors import SafetensorError, safe_open

from octavo.diagnostics.errors import OctavoError
from octavo.models.download_progress import download_progress
from octavo.models.wrappers import is_needed_for_text

OPENVINO_IR, OPENVINO_WEIGHTS = "openvino_model.xml", "openvino_model.bin"
WHOLE_WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
METADATA_FILES = [
    *("*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "tokenizer.model.*"),
    NAMED_TEMPLATES,
    OPENVINO_IR,
]

type Stamp = tuple[int, int, str]  # a file's size, its time of change, and a hash of samples

_SAMPLES, _SAMPLE_BYTES = 16, 4096


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    on_hub: bool
    stamps: dict[str, Stamp] | None = None  # of a local folder's files, when it was located

    @property
    def repository(self) -> str:
        """A name may go on to pick some of its files, as in OWNER/REPO:Q4_K_M."""
        return self.name.partition(":")[0]

    def identity(self) -> object:
        """Differs between any two versions of the model."""
        return (self.name, self.folder.name) if self.on_hub else (str(self.folder), self.stamps)

    def check_served_by(self, backend: str) -> None:
        """Every back end reads a plain model."""

    def stamped(self) -> Self:
        return self if self.on_hub else replace(self, stamps=self._stamp())

    @property
    def has_weights(self) -> bool:
        """Going by what is on disk now."""
        files = [path for path in self._weight_files() if not path.name.startswith("adapter_")]
        return self.is_openvino_ir or bool(files)

    @property
    def is_openvino_ir(self) -> bool:
        return OPENVINO_IR in self.stamps if self.stamps else (self.folder / OPENVINO_IR).exists()

    def check_unchanged(self, suffix: str = "") -> None:
        """Keeps a server from mixing two versions of a model."""
        changes = self.stamps.items() ^ self._stamp().items() if self.stamps else set()
        if names := [name for name, _ in changes if name.endswith(suffix)]:
            raise OctavoError(
                f"{self.folder / min(names)} has changed since Octavo started. "
                "Start Octavo again to use the model as it is now."
            )

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if not os.path.lexists(path := self.folder / name):
            return {}
        with reading(path):
            content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise OctavoError(f"{path} must hold a JSON object.")
        return content

    def fetch(self, patterns: list[str]) -> None:
        if self.on_hub:
            download(self.repository, self.folder.name, patterns)

    def fetch_weights(self, only_text: bool = False) -> list[Path]:
        """Only safetensors: the other formats are pickles, which can run code.

        `only_text` leaves out the shards that hold nothing but image encoders and the like.
        """
        self.check_unchanged(".safetensors")
        if not self._has_listed_weights(only_text):
            self.fetch([WHOLE_WEIGHTS])  # it wins over an index, as in transformers
        if not self._has_listed_weights(only_text):
            self.fetch(self._listed_weights(only_text) or ["*.safetensors"])
        if not (files := self._weight_files(only_text)):
            raise OctavoError(
                f"{self.name} has no {WHOLE_WEIGHTS}. Octavo reads safetensors weights only."
            )
        file_of: dict[str, Path] = {}
        for path in files:
            for tensor in tensor_names(path):
                if file_of.setdefault(tensor, path) != path and not self._listed_weights():
                    raise OctavoError(
                        f"{file_of[tensor]} and {path.name} both hold {tensor}. Remove one."
                    )
        return files

    def weight_bytes(self) -> int:
        """Of what is on disk now."""
        files = [self.folder / OPENVINO_WEIGHTS] if self.is_openvino_ir else self._weight_files()
        return sum(path.stat().st_size for path in files if path.exists())

    def _listed_weights(self, only_text: bool = False) -> list[str]:
        """The files that transformers would read."""
        named = self.read_json("config.json").get("transformers_weights")
        if named and not named.endswith(".json"):
            return [named]
        if not named and (self.folder / WHOLE_WEIGHTS).exists():
            return [WHOLE_WEIGHTS]
        shards = self.read_json(named or SHARD_INDEX).get("weight_map", {}).items()
        return sorted({file for name, file in shards if not only_text or is_needed_for_text(name)})

    def _has_listed_weights(self, only_text: bool) -> bool:
        names = self._listed_weights(only_text)
        return bool(names) and all((self.folder / name).exists() for name in names)

    def _weight_files(self, only_text: bool = False) -> list[Path]:
        if names := self._listed_weights(only_text):
            return [self.folder / name for name in names]
        # vLLM takes any names. Mistral adds a second copy, under tensor names of its own.
        found = sorted(self.folder.glob("[!.]*.safetensors"))
        return [p for p in found if not p.name.startswith(("consolidated", "adapter_"))] or found

    def _stamp(self) -> dict[str, Stamp]:
        stamps = {}
        for name in sorted(self._names_to_stamp()):
            with contextlib.suppress(OSError):
                stamps[name] = _stamp_of(self.folder / name)
        return stamps

    def _names_to_stamp(self) -> set[str]:
        patterns = [*METADATA_FILES, "*.safetensors", OPENVINO_WEIGHTS]  # not logs or notes
        patterns += "[0-9]*_*/config.json", f"[0-9]*_*/{WHOLE_WEIGHTS}"  # sentence-transformers'
        names = {str(f.relative_to(self.folder)) for p in patterns for f in self.folder.glob(p)}
        with contextlib.suppress(OctavoError):  # whoever needs the file reports it
            names.update(self._listed_weights())
        return names


def _stamp_of(path: Path) -> Stamp:
    """Reproducible images give every file one date, and a fine-tune has its base's size."""
    status, samples = path.stat(), xxhash.xxh3_64()
    with path.open("rb") as file:
        for start in range(0, status.st_size, max(_SAMPLE_BYTES, status.st_size // _SAMPLES)):
            samples.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return status.st_size, status.st_mtime_ns, samples.hexdigest()


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read one of a model's files into an error that names it."""
    try:
        yield
    except OSError as error:
        if path.is_symlink() and not path.exists():
            raise OctavoError(
                f"{path} is a link to {path.readlink()}, which is not there. "
                "Copy or mount the link's target too."
            ) from error
        raise OctavoError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, SafetensorError) as error:
        raise OctavoError(f"{path} is damaged or incomplete: {error}") from error


def tensor_names(path: Path) -> list[str]:
    with reading(path), path.open("rb"):  # safetensors calls any file that it cannot open missing
        shard: Any = safe_open(path, "numpy")
    return list(shard.keys())


def download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """The snapshot's folder."""
    nested = [f"*/{pattern}" for pattern in patterns if pattern != "*.jinja"]  # `*` matches `/`
    with using_hub(name, revision), download_progress(name) as counter:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=nested,
                tqdm_class=counter,
            )
        )


@contextlib.contextmanager
def using_hub(name: str, revision: str | None) -> Iterator[None]:
    """Turns a failure of the Hugging Face client into an error that says what to do."""
    try:
        yield
    except OctavoError:
        raise
    except errors.HFValidationError as error:
        raise OctavoError(f"{name!r} is neither a folder nor a Hugging Face id.") from error
    except errors.GatedRepoError as error:
        raise OctavoError(
            f"{name} is gated. Accept its terms on huggingface.co, then set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise OctavoError(f"{name} has no revision {revision!r}.") from error
    except errors.RepositoryNotFoundError as error:
        raise OctavoError(
            f"{name} is neither a folder nor a model on Hugging Face. "
            "Check its spelling, or set HF_TOKEN if it is private."
        ) from error
    except Exception as error:  # the client lets its HTTP library's and the disk's errors through
        cause = " ".join(str(error.__cause__ or error).split())
        raise OctavoError(
            f"Cannot download {name}; check its spelling, HF_TOKEN and the network: {cause}"
        ) from error
