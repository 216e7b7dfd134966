"""A LoRA adapter as PEFT saves it, and the model that it changes."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from octavo.diagnostics.errors import OctavoError
from octavo.models.source import METADATA_FILES, Source

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class AdapterSource(Source):
    """Its folder is the adapter's, and its weights are the base's."""

    base: Source = field(kw_only=True)

    def identity(self) -> object:
        return super().identity(), self.base.identity()

    def check_served_by(self, backend: str) -> None:
        if backend == "hpu":  # whose calibration reads the weights for itself
            raise OctavoError(
                f"{self.name} has a LoRA adapter, which hpu does not merge. "
                "Merge it with PEFT's merge_and_unload, and give the result."
            )

    def check_unchanged(self, suffix: str = "") -> None:
        super().check_unchanged(suffix)
        self.base.check_unchanged(suffix)

    def fetch_weights(self, only_text: bool = False) -> list[Path]:
        return self.base.fetch_weights(only_text)

    def weight_bytes(self) -> int:
        return self.base.weight_bytes()

    def fetch_adapter(self) -> Path:
        if not (path := self.folder / ADAPTER_WEIGHTS).exists():
            self.fetch([ADAPTER_WEIGHTS])
        if not path.exists():
            raise OctavoError(
                f"{self.name} has no {ADAPTER_WEIGHTS}. Octavo reads safetensors weights only."
            )
        return path

    def link_metadata(self, folder: Path) -> None:
        """The adapter's files win: it may have been trained with its own tokens and template."""
        has_template = "chat_template" in self.read_json("tokenizer_config.json")
        for source in self, self.base:
            for path in (x for pattern in METADATA_FILES for x in source.folder.glob(pattern)):
                link = folder / path.relative_to(source.folder)
                is_outranked = source is self.base and has_template and path.suffix == ".jinja"
                if not (os.path.lexists(link) or is_outranked):
                    link.parent.mkdir(exist_ok=True)
                    link.symlink_to(path)
