"""Tiny random embedding and rerank models, and running any such model on a back end."""

import numpy as np
import torch
import transformers
from tokenizers import processors

from octavo.text.pooling import PoolingTokenizer
from octavo.text.vocabulary import Vocabulary
from support.models import BOS, EOS, PROSE, VOCAB, byte_tokenizer

PAD = EOS + 1
MOST_TOKENS = 200
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": MOST_TOKENS,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": PAD,
    "num_labels": 1,
}
_OFFSET = {"max_position_embeddings": MOST_TOKENS + PAD + 1}
_FIELDS = {
    "bert": {},
    "roberta": _OFFSET | {"type_vocab_size": 1, "hidden_size": 100},
    "xlm-roberta": _OFFSET | {"type_vocab_size": 1, "num_attention_heads": 2},
    "distilbert": {"hidden_dim": 200},
    "qwen3": {"head_dim": 128, "num_key_value_heads": 2},
    "gemma3_text": {
        "head_dim": 256,
        "num_key_value_heads": 1,
        "use_bidirectional_attention": True,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 60,
    },
}


def prose(*lengths):
    """A text of each length, in bytes and so in the tiny models' tokens."""
    return [PROSE[97 * n : 97 * n + length] for n, length in enumerate(lengths)]


def save(family, folder, kind=transformers.AutoModel, template=None):
    """Every parameter matters. Returns the folder."""
    config = transformers.AutoConfig.for_model(family, **_COMMON | _FIELDS[family])
    torch.manual_seed(0)
    model = kind.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
        else:
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer().backend_tokenizer
    second = "$B:1 </s>:1" if family == "bert" else "</s> $B </s>"
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", f"<s> $A </s> {second}", [("<s>", BOS), ("</s>", EOS)]
    )
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=template,
        model_input_names=names,
        model_max_length=MOST_TOKENS,
    ).save_pretrained(folder)
    return folder


class Loaded:
    """Takes texts as the gateway does when it is asked to truncate."""

    def __init__(self, backend):
        self.backend, self.encoder = backend, backend.load()
        model = backend.model
        vocabulary, named = Vocabulary(model.tokenizer_file), model.description.special_tokens
        self.tokenizer = PoolingTokenizer(backend.pooling, vocabulary, named)

    def embed(self, texts, prompt_name=None):
        pooling = self.backend.pooling
        prompt = pooling.prompts[prompt_name] if prompt_name else pooling.default_prompt
        return self._each(self.tokenizer.texts(texts, prompt, self.backend.max_model_len))

    def logits(self, pairs):
        given = self.backend.pooling.default_prompt, self.backend.max_model_len
        return self._each([self.tokenizer.pairs(q, [d], *given)[0] for q, d in pairs])[:, 0]

    def _each(self, texts):
        return np.array([self.encoder.forward([text])[0] for text in texts])


def cosine_errors(got, expected):
    got, expected = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (got, expected))
    return 1 - (got * expected).sum(1)
