"""Tokenizers for models that have no `tokenizer.json`.

transformers converts the first two formats as well, but to ids that depend on its version.
"""

import base64
from collections.abc import Mapping
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, Unigram

from octavo.diagnostics.errors import OctavoError
from octavo.models.source import Source, reading

Converted = tuple[Tokenizer, dict[str, Any]]  # with defaults for tokenizer_config.json

_SPACE = "▁"


def convert_tokenizer(source: Source, config: dict[str, Any]) -> Converted:
    if tekken := source.read_json("tekken.json"):
        return _from_tekken(tekken)
    for path in sorted(source.folder.glob("tokenizer.model*")):
        with reading(path):
            return from_sentencepiece(ModelProto.FromString(path.read_bytes()), config)
    import transformers  # vocab.json and merges.txt leave the rules for splitting to a class

    converted = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
    tokenizer = getattr(converted, "backend_tokenizer", None)
    if not tokenizer or tokenizer.get_vocab_size(False) <= len(converted.all_special_tokens):
        raise OctavoError(
            f"{source.name} has no tokenizer.json, and no files that one can be made from."
        )
    return tokenizer, converted.special_tokens_map


def from_sentencepiece(model: ModelProto, config: dict[str, Any]) -> Converted:
    pieces, trainer, rules = list(model.pieces), model.trainer_spec, model.normalizer_spec
    ids = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    named = {name: pieces[token_id].piece for name, token_id in ids.items() if token_id >= 0}
    if trainer.model_type == trainer.BPE:
        vocab = {p.piece: token_id for token_id, p in enumerate(pieces)}
        merges = _merges({p.piece: -p.score for p in pieces if p.type == p.NORMAL})
        unknown = {"unk_token": named["unk_token"], "fuse_unk": True}
        tokenizer = Tokenizer(BPE(vocab, merges, byte_fallback=trainer.byte_fallback, **unknown))
    else:
        scores = [(p.piece, p.score) for p in pieces]
        tokenizer = Tokenizer(Unigram(scores, trainer.unk_id, trainer.byte_fallback))
    tokenizer.add_tokens(
        [
            AddedToken(p.piece, special=p.type == p.CONTROL, normalized=False)
            for p in pieces
            if p.type in (p.CONTROL, p.USER_DEFINED)
        ]
    )

    steps, back = [], [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" +"), " ")]
    if rules.add_dummy_prefix and config.get("add_prefix_space") is not False:
        back.append(decoders.Strip(" ", left=1))
        if config.get("legacy") is False:  # then no space follows a special token
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
        else:
            steps.append(normalizers.Prepend(_SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(back)
    return tokenizer, named | {"add_bos_token": True}


def _from_tekken(tekken: dict[str, Any]) -> Converted:
    """Mistral's format. Special tokens take the first ids."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if not tekken.get("special_tokens"):
        raise OctavoError("This tekken.json does not name its special tokens. Add tokenizer.json.")
    config, letters = tekken["config"], bytes_to_unicode()
    names = {token["rank"]: token["token_str"] for token in tekken["special_tokens"]}
    special = [names.get(n, f"<SPECIAL_{n}>") for n in range(config["default_num_special_tokens"])]
    ranks = {
        "".join(letters[byte] for byte in base64.b64decode(token["token_bytes"])): token["rank"]
        for token in tekken["vocab"][: config["default_vocab_size"] - len(special)]
    }
    vocab = {token: token_id for token_id, token in enumerate([*special, *ranks])}
    tokenizer = Tokenizer(BPE(vocab, _merges(ranks), ignore_merges=True))
    tokenizer.add_special_tokens(special)
    split = pre_tokenizers.Split(Regex(config["pattern"]), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Every way to join two tokens into a third, lowest rank first."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ranks and token[cut:] in ranks
    ]
