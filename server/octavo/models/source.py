"""A model's original files: a folder, or a snapshot of a Hugging Face repository."""

import json
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from octavo.diagnostics.errors import OctavoError

OPENVINO_IR = "openvino_model.xml"
METADATA_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", OPENVINO_IR]


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    on_hub: bool

    def identity(self) -> object:
        """Changes whenever the model does."""
        if self.on_hub:
            return self.name, self.folder.name
        patterns = (
            *METADATA_FILES,
            "*.safetensors",
        )  # not the notes or logs that may lie beside them
        files = sorted(path for pattern in patterns for path in self.folder.glob(pattern))
        return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]

    def fetch(self, patterns: list[str]) -> None:
        if self.on_hub:
            _download(self.name, self.folder.name, patterns)

    def fetch_weights(self) -> list[Path]:
        """Only safetensors: the other formats are pickles, which can run code."""
        names = ["model.safetensors"]
        if (index := self.folder / "model.safetensors.index.json").exists():
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if missing := [name for name in names if not (self.folder / name).exists()]:
            self.fetch(missing)
        for name in names:
            if not (self.folder / name).exists():
                raise OctavoError(
                    f"{self.name} has no {name}. Octavo reads safetensors weights only."
                )
        return [self.folder / name for name in names]


def locate(name: str, revision: str | None) -> Source:
    """A snapshot that is already on disk is used as it is, with no network request."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise OctavoError(f"--revision is for Hugging Face models, but {name} is a folder.")
        source = Source(name, folder.resolve(), on_hub=False)
    elif folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise OctavoError(f"{name} is not a folder. Give a model's folder or its Hugging Face id.")
    else:
        source = Source(name, _find_snapshot(name, revision), on_hub=True)
    if not (source.folder / "config.json").exists():
        raise OctavoError(f"{name} has no config.json, so it is not a Hugging Face model.")
    return source


def _find_snapshot(name: str, revision: str | None) -> Path:
    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    except errors.HFValidationError as error:
        raise OctavoError(f"{name!r} is neither a folder nor a Hugging Face id.") from error
    return (
        Path(config).parent
        if isinstance(config, str)
        else _download(name, revision, METADATA_FILES)
    )


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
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
