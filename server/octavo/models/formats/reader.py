"""Opens a model's weights, in whichever format it has them."""

from octavo.models.description import Model
from octavo.models.formats.checkpoint import Checkpoint
from octavo.models.formats.quantization import read_decoder
from octavo.models.formats.safetensors import Safetensors


def open_checkpoint(model: Model) -> Checkpoint:
    """Downloads the weights."""
    files = model.source.fetch_weights()
    return Checkpoint(read_decoder(model.description.config)(Safetensors(files)))
