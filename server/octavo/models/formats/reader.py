"""Opens a model's weights, in whichever format it has them."""

from octavo.models.description import Model
from octavo.models.formats.checkpoint import Checkpoint
from octavo.models.formats.quantization import read_decoder
from octavo.models.formats.safetensors import Safetensors
from octavo.models.gguf_source import GgufSource


def open_checkpoint(model: Model) -> Checkpoint:
    """Downloads the weights."""
    source = model.source
    files = source.fetch_weights()
    if isinstance(source, GgufSource):
        from octavo.models.formats.gguf.file import GgufFile
        from octavo.models.formats.gguf.tensors import original_tensors

        return Checkpoint(original_tensors(GgufFile(source)), source.label)
    return Checkpoint(read_decoder(model.description.config)(Safetensors(files)))
