"""The tiny Llama as a GGUF file, by the `gguf` package's writer and quantizers."""

import functools

import gguf
import torch
from gguf import GGMLQuantizationType as Type

from support import models

TOKENS = sorted(models.byte_tokenizer().get_vocab().items(), key=lambda item: item[1])
KEYS = {
    "llama.block_count": 2,
    "llama.context_length": 512,
    "llama.embedding_length": 128,
    "llama.feed_forward_length": 256,
    "llama.attention.head_count": 4,
    "llama.attention.head_count_kv": 2,
    "llama.attention.key_length": 64,
    "llama.attention.layer_norm_rms_epsilon": 1e-6,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [token for token, _ in TOKENS],
    "tokenizer.ggml.token_type": [1] * 256 + [3, 3],
    "tokenizer.ggml.bos_token_id": models.BOS,
    "tokenizer.ggml.eos_token_id": models.EOS,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": models.TEMPLATE,
}


@functools.cache
def decoded_model(kind):
    """Its weights as the file has them, and the file's tensors."""
    model, tensors = models.build("llama", intermediate_size=256), {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, parameter in model.named_parameters():
        own = kind if parameter.ndim == 2 else Type.F32
        stored = gguf.quantize(parameter.numpy(), own).copy()
        parameter.copy_(torch.tensor(gguf.dequantize(stored, own)))
        if "q_proj" in name or "k_proj" in name:
            stored = stored.reshape(-1, 2, 32, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
        tensors[names.get_name(name, [".weight"])] = stored, own
    return model, tensors


def write(path, kind=Type.Q4_0, keys=(), tensors=(), architecture="llama", **options):
    """A key or tensor that is None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (KEYS | dict(keys)).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (decoded_model(kind)[1] | dict(tensors)).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
