"""Opens a model's weights, in whichever format it has them."""

from octavo.models.adapter_source import AdapterSource
from octavo.models.description import Model
from octavo.models.formats.checkpoint import Checkpoint
from octavo.models.formats.fp8 import Fp8
from octavo.models.formats.lora import Adapter
from octavo.models.formats.packed import unpacked
from octavo.models.formats.quantization import read_quantization
from octavo.models.formats.safetensors import Safetensors
from octavo.models.formats.tensors import Tensors
from octavo.models.gguf_source import GgufSource


def open_checkpoint(model: Model) -> Checkpoint:
    """Downloads the weights."""
    source = model.source
    files = source.fetch_weights(only_text=True)
    if isinstance(source, GgufSource):
        from octavo.models.formats.gguf.file import GgufFile
        from octavo.models.formats.gguf.tensors import original_tensors

        return Checkpoint(original_tensors(GgufFile(source)), source.label)
    stored, quantization = Safetensors(files), read_quantization(model.description.config)
    tensors: Tensors = Fp8(
        unpacked(stored, quantization.packing) if quantization.packing else stored,
        quantization.fp8.block if quantization.fp8 else None,
    )
    if isinstance(source, AdapterSource):
        tensors = Adapter(source).merged_into(tensors)
    return Checkpoint(tensors)
