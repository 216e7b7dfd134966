"""A GGUF model, in one file or several: its metadata, and its tensors under llama.cpp's names."""

import functools
from typing import Any

import msgspec

from octavo.diagnostics.errors import OctavoError
from octavo.models.formats.gguf.blocks import can_unpack, unpack
from octavo.models.formats.gguf.header import TensorInfo, read_header
from octavo.models.formats.quantized import Array, Quantized
from octavo.models.formats.views import View
from octavo.models.gguf_source import GgufSource

REQUIRED: Any = object()
_PROJECTOR = "the projector for a model's images or sound. Give the language model's file"
_OTHER_KINDS = {
    "mmproj": _PROJECTOR,
    "clip": _PROJECTOR,
    "imatrix": "an importance matrix, which llama.cpp quantizes with. Give a model's file",
    "controlvector": "a control vector. Give a model's file",
    "adapter": "a LoRA adapter. Merge it into its base with llama-export-lora, "
    "or give the adapter's Hugging Face folder",
}


class GgufFile:
    def __init__(self, source: GgufSource) -> None:
        self.name = source.label
        self.infos: dict[str, TensorInfo] = {}
        self._source = source
        self._starts: dict[str, tuple[str, int]] = {}
        for part in source.parts:
            with source.open(part) as file:
                header = read_header(file)
            if part == source.parts[0]:
                self.metadata = header.metadata
            self.infos |= header.tensors
            for name, info in header.tensors.items():
                self._starts[name] = part, header.nbytes + info.offset
        self._check()

    def _check(self) -> None:
        for key in "general.type", "general.architecture":
            if kind := _OTHER_KINDS.get(self.get(key, str, "")):
                raise OctavoError(f"{self.name} is {kind}.")
        if (listed := self.get("split.tensors.count", int, len(self.infos))) != len(self.infos):
            raise OctavoError(
                f"{self.name} is part of a model with {listed} tensors, but {len(self.infos)} are "
                "here. The parts need their own names, which end like -00001-of-00003.gguf."
            )
        for info in self.infos.values():
            if not can_unpack(info.type):
                raise self.unsupported(f"{info.type.name} tensors")

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        if key not in self.metadata:
            if default is REQUIRED:
                raise self.damaged(f"it has no {key}")
            return default
        try:
            return msgspec.convert(self.metadata[key], kind)
        except msgspec.ValidationError as error:
            raise self.damaged(f"{key} is {self.metadata[key]!r:.40}. {error}") from error

    def damaged(self, cause: str) -> OctavoError:
        return OctavoError(f"{self.name} is damaged or incomplete: {cause}")

    def unsupported(self, feature: str) -> OctavoError:
        return OctavoError(
            f"{self.name} has {feature}, which Octavo cannot read from GGUF. "
            "Give another file, or the model that it was made from."
        )

    def view(self, name: str) -> View:
        shape = self.infos[name].shape
        is_stacked = "_exps." in name and len(shape) > 1
        read = functools.partial(self._read, name)
        return View(shape[1:], read, shape[0]) if is_stacked else View(shape, read)

    def _read(self, name: str, expert: int | None) -> Array | Quantized:
        info, (part, start) = self.infos[name], self._starts[name]
        shape, size = info.shape, info.nbytes
        if expert is not None:
            shape, size = shape[1:], size // shape[0]
        with self._source.open(part) as file:
            file.seek(start + size * (expert or 0))
            return unpack(file.read(size), info.type, shape)
