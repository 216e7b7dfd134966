"""Tells embedding and rerank models from those that generate, and reads how they pool.

The files are those of sentence-transformers, whose defaults hold where a model has none.
"""

import os
from typing import Any, get_args

import msgspec
from tokenizers import Tokenizer
from tokenizers.models import Unigram

from octavo.diagnostics.errors import OctavoError
from octavo.models.source import WHOLE_WEIGHTS, Source, reading
from octavo.protocol.pooling import Dense, Function, Mode, Normalize, Pooling

Config = dict[str, Any]

# Their positions count from one past the padding token's id.
OFFSET_POSITIONS = "roberta", "xlm-roberta", "camembert", "mpnet"
_ENCODERS = "bert", "distilbert", "albert", "electra", "modernbert", *OFFSET_POSITIONS
_MODE_FLAGS: dict[str, Mode] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
# What Qwen3-Reranker was trained on. Its first revisions have this in the model card alone.
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content }}\n<Query>: {{ messages[1].content }}\n"
    "<Document>: {{ messages[2].content }}<|im_end|>\n<|im_start|>assistant\n"
    "<think>\n\n</think>{{ '\\n\\n' }}"
)


class _Module(msgspec.Struct):
    type: str
    path: str = ""


def read_pooling(
    source: Source, config: Config, tokenizer: Tokenizer, template: str
) -> Pooling | None:
    """None for a model that generates text. `template` is its chat template, if it has one."""
    pooling = _recognize(source, config, tokenizer, template)
    # SentencePiece drops spaces at the end of a text, where its tokenizer.json makes a token.
    return pooling and msgspec.structs.replace(pooling, strips=isinstance(tokenizer.model, Unigram))


def _recognize(
    source: Source, config: Config, tokenizer: Tokenizer, template: str
) -> Pooling | None:
    architecture = (config.get("architectures") or [""])[0]
    if os.path.lexists(path := source.folder / "modules.json"):
        with reading(path):
            modules = msgspec.json.decode(path.read_text("utf-8-sig"), type=list[_Module])
            return msgspec.convert(_read_modules(source, config, modules, template), Pooling)
    if architecture.endswith("ForSequenceClassification"):
        return Pooling("rerank", score_activation=_score_activation(source, config))
    if config["model_type"] == "qwen3" and "qwen3-reranker" in source.name.lower():
        return Pooling(
            "rerank",
            ["lasttoken"],
            answer_ids=[tokenizer.token_to_id(answer) for answer in ("yes", "no")],
            score_activation="Sigmoid",
            default_prompt=_QWEN3_INSTRUCTION,
            template=_QWEN3_TEMPLATE,
        )
    if config["model_type"] in _ENCODERS and not config.get("is_decoder"):
        return Pooling("embed", ["mean"])
    return None


def most_tokens(source: Source, config: Config, positions: int | None) -> int | None:
    """A model is often trained on shorter texts than it has positions for."""
    if positions and config["model_type"] in OFFSET_POSITIONS:
        positions -= config["pad_token_id"] + 1
    stated = source.read_json("sentence_bert_config.json").get("max_seq_length")
    stated = stated or source.read_json("tokenizer_config.json").get("model_max_length")
    is_real = isinstance(stated, int) and stated < 1 << 30  # else transformers' mark for none
    return min(filter(None, [positions, stated if is_real else None]), default=None)


def _read_modules(source: Source, config: Config, modules: list[_Module], template: str) -> Config:
    """The fields of `Pooling`."""
    saved = source.read_json("config_sentence_transformers.json")
    transformer = source.read_json("sentence_bert_config.json")
    prompts = {name: text or "" for name, text in (saved.get("prompts") or {}).items()}
    kind = saved.get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise _unsupported(source, f"it is a {kind}")
    fields: Config = {
        "task": "rerank" if kind == "CrossEncoder" else "embed",
        "modules": [],
        "prompts": prompts,
        "default_prompt": prompts.get(saved.get("default_prompt_name"), ""),
        "lowercases": bool(transformer.get("do_lower_case")),
    }
    if kind == "CrossEncoder":
        fields["score_activation"] = _score_activation(source, config)
    if "message" in transformer.get("modality_config", {}):
        fields["template"] = template
    for index, module in enumerate(modules):
        match module.type.rpartition(".")[2], index:
            case "Transformer", 0 if not module.path:
                pass
            case "Pooling", 1:
                own = _module_config(source, module)
                flagged = [m for flag, m in _MODE_FLAGS.items() if own.get(f"pooling_mode_{flag}")]
                modes = own.get("pooling_mode") or flagged or "mean"
                fields["modes"] = [modes] if isinstance(modes, str) else modes
                fields["pools_prompt"] = own.get("include_prompt", True)
            case "LogitScore", 1:
                own = _module_config(source, module)
                answers = own.get("true_token_id"), own.get("false_token_id")
                fields["modes"] = ["lasttoken"]
                fields["answer_ids"] = [answer for answer in answers if answer is not None]
            case "Dense", _ if "modes" in fields:
                own = _module_config(source, module)
                if own.get("use_residual"):
                    raise _unsupported(source, f"{module.path} has a residual connection")
                activation = _function(source, own.get("activation_function", "Tanh"))
                fields["modules"].append(Dense(f"{module.path}/{WHOLE_WEIGHTS}", activation))
            case "Normalize", _ if "modes" in fields:
                fields["modules"].append(Normalize())
            case "Dropout", _:
                pass
            case _:
                raise _unsupported(source, f"modules.json has {module.type} in place {index}")
    if fields["task"] == "embed" and "modes" not in fields:
        raise _unsupported(source, "modules.json has no Pooling")
    return fields


def _module_config(source: Source, module: _Module) -> Config:
    if not (source.folder / (name := f"{module.path}/config.json")).exists():
        source.fetch([name])
    if not (config := source.read_json(name)):
        raise OctavoError(f"{source.name} lacks {name}, which its modules.json names.")
    return config


def _score_activation(source: Source, config: Config) -> Function:
    if len(labels := config.get("id2label") or "?") > 1 and any(
        name.endswith("ForSequenceClassification") for name in config.get("architectures") or []
    ):
        raise _unsupported(source, f"it classifies into {len(labels)} labels, and a reranker has 1")
    return _function(
        source,
        source.read_json("config_sentence_transformers.json").get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid",
    )


def _function(source: Source, path: str) -> Function:
    for name in get_args(Function):
        if path.rpartition(".")[2] == name:
            return name  # type: ignore[no-any-return]
    raise _unsupported(source, f"it uses the activation {path}")


def _unsupported(source: Source, reason: str) -> OctavoError:
    return OctavoError(f"Cannot serve {source.name} for embeddings or rerank: {reason}.")
