"""A model's tokenizer: `tokenizer.json` as published, plus what its config asks for.

AutoTokenizer keeps only the file's vocabulary. It takes the rules for splitting and decoding from
a class, which is often another model's and changes between versions.
"""

import os
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from octavo.models.description import TOKENIZER_FILE
from octavo.models.source import Source, reading
from octavo.models.tokenizer_formats import convert_tokenizer

_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


def read_tokenizer(source: Source) -> tuple[Tokenizer, dict[str, str]]:
    """With the special tokens that templates know by name, such as "bos_token"."""
    config = source.read_json("tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # the older layout
        config |= source.read_json("special_tokens_map.json")
        config["added_tokens_decoder"] = {
            token_id: {"content": content}
            for content, token_id in source.read_json("added_tokens.json").items()
        }
    if os.path.lexists(path := source.folder / TOKENIZER_FILE):
        with reading(path):
            tokenizer = Tokenizer.from_buffer(path.read_text("utf-8-sig").encode())
        usual = _named_by_model(source, tokenizer)
    else:
        tokenizer, usual = convert_tokenizer(source, config)
    tokenizer.no_truncation()
    tokenizer.no_padding()

    config = usual | config
    named, unnamed = _special_tokens(config)
    _add_tokens(tokenizer, config["added_tokens_decoder"], [*named.values(), *unnamed])
    bos, eos = (
        named.get(name) if config.get(f"add_{name}") else None
        for name in ("bos_token", "eos_token")
    )
    _add_bos_and_eos(tokenizer, bos, eos)
    return tokenizer, named


def _named_by_model(source: Source, tokenizer: Tokenizer) -> dict[str, str]:
    """For a tokenizer's config that leaves them out, as GPT-2's does."""
    config, added = source.read_json("config.json"), tokenizer.get_added_tokens_decoder()
    return {
        name: token.content
        for name in ("bos_token", "eos_token")
        for token_id, token in added.items()
        if token.special and config.get(f"{name}_id") == token_id
    }


def _special_tokens(config: dict[str, Any]) -> tuple[dict[str, str], list[str]]:
    def text(token: Any) -> Any:
        return token.get("content") if isinstance(token, dict) else token

    named = {name: text(token) for name, token in config.items() if name.endswith("_token")}
    unnamed: list[str] = []
    for key in "additional_special_tokens", "extra_special_tokens":
        if isinstance(tokens := config.get(key) or [], dict):
            named |= {name: text(token) for name, token in tokens.items()}
        else:
            unnamed += map(text, tokens)
    return {name: token for name, token in named.items() if isinstance(token, str)}, unnamed


def _add_tokens(tokenizer: Tokenizer, by_id: dict[Any, Any], special: list[str]) -> None:
    """A token that the file has keeps its id and its flags, but may become special."""
    tokens = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    next_id = tokenizer.get_vocab_size()
    for token_id, fields in sorted((int(key), fields) for key, fields in by_id.items()):
        content = fields["content"]
        if tokenizer.token_to_id(content) is None:
            for unused in range(next_id, token_id):  # the library numbers tokens in turn
                tokens[f"<|unused {unused}|>"] = AddedToken(f"<|unused {unused}|>", special=True)
            next_id = max(next_id, token_id) + 1
        flags = {flag: fields[flag] for flag in _FLAGS if flag in fields}
        flags.setdefault("special", content in special)
        tokens.setdefault(content, AddedToken(content, **flags)).special |= flags["special"]
    for content in filter(None, special):
        tokens.setdefault(content, AddedToken(content, special=True)).special = True
    tokenizer.add_tokens(list(tokens.values()))


def _add_bos_and_eos(tokenizer: Tokenizer, bos: str | None, eos: str | None) -> None:
    """Unless the file adds them already."""
    sample = tokenizer.encode("a")
    inside = [n for n, is_added in enumerate(sample.special_tokens_mask) if not is_added]
    before, after = sample.tokens[: inside[0]], sample.tokens[inside[-1] + 1 :]
    wanted = {
        "before": [bos, *before] if bos and bos not in before else before,
        "after": [*after, eos] if eos and eos not in after else after,
    }
    if [before, after] != list(wanted.values()):
        tokenizer.post_processor = processors.TemplateProcessing(
            single="before $A after",
            special_tokens=[
                {"id": side, "tokens": tokens, "ids": [*map(tokenizer.token_to_id, tokens)]}
                for side, tokens in wanted.items()
            ],
        )
