"""A GGUF file's tokenizer. The file holds tokens, and only a name for the rules that split text."""

from typing import Annotated, Any

from gguf import TokenType
from msgspec import Meta
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from octavo.models.formats.gguf.file import REQUIRED, GgufFile
from octavo.models.tokenizer_formats import Converted, from_sentencepiece

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _like_gpt4(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _like_gpt4o(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# These take a word that is a token whole, whatever the merges say, and begin with BOS.
_LIKE_LLAMA3, _LIKE_TEKKEN = "llama-bpe llama3 llama-v3 falcon3 lfm2", "tekken pixtral"
# By the values of tokenizer.ggml.pre. Each pattern splits what the one before it leaves.
_PATTERNS = {
    name: patterns
    for names, patterns in {
        "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
        "gpt-2 phi-2 olmo mpt granite-docling mellum": [_GPT2],
        "smollm refact starcoder command-r minerva-7b": [r"\p{N}", _GPT2],
        f"{_LIKE_LLAMA3} dbrx smaug-bpe": [_like_gpt4(r"\p{N}{1,3}")],
        "qwen2 deepseek-r1-qwen stablelm2 megrez": [_like_gpt4(r"\p{N}")],
        "qwen35": [_like_gpt4(r"\p{N}", r"\p{L}\p{M}")],
        "gpt-4o llama4": [_like_gpt4o(r"\p{N}{1,3}", f"{_SUFFIX}?")],
        _LIKE_TEKKEN: [_like_gpt4o(r"\p{N}")],
        "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"],
    }.items()
    for name in names.split()
}
# The file names one EOS token, where a chat model may end a turn with another.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
)
_WHOLE = TokenType.CONTROL, TokenType.USER_DEFINED
_SPACE = "▁"


class Vocabulary:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        tokens = self._get("tokens", Annotated[list[str], Meta(min_length=1)])
        self._as_many = Meta(min_length=len(tokens), max_length=len(tokens))
        usual = [TokenType.NORMAL] * len(tokens)
        types = Annotated[list[Annotated[int, Meta(ge=0, le=int(max(TokenType)))]], self._as_many]
        self._types = [x or TokenType.NORMAL for x in self._get("token_type", types, usual)]
        while len(tokens) > 1 and self._types[len(tokens) - 1] == TokenType.UNUSED:
            tokens = tokens[:-1]  # padding, up to the size of the embedding table
        self._ids = {token or f"[EMPTY_{n}]": n for n, token in enumerate(tokens)}
        if len(self._ids) < len(tokens):
            raise file.damaged("its vocabulary has a token twice")
        self._tokens = list(self._ids)

    def tokenizer(self) -> Converted:
        makers = {"llama": self._sentencepiece, "gpt2": self._byte_level, "gemma4": self._gemma4}
        if (model := self._get("model", str)) not in makers:
            raise self._file.unsupported(f"a {model!r:.40} tokenizer")
        tokenizer, config = makers[model]()
        is_phi3 = model == "llama" and self._file.get("general.architecture", str) == "phi3"
        tokenizer.add_tokens(
            [
                AddedToken(
                    token,
                    special=kind == TokenType.CONTROL,
                    normalized=False,
                    rstrip=is_phi3 and token not in ("<s>", "<|endoftext|>"),
                )
                for token, kind in zip(self._tokens, self._types, strict=False)
                if kind in _WHOLE
            ]
        )
        for name in "add_bos_token", "add_eos_token":
            config[name] = self._get(name, bool, config.get(name, False))
        config["add_bos_token"] |= model == "gemma4"  # its first files say otherwise, wrongly
        for name, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
            if (token_id := self._id_of(key)) is not None:
                config[f"{name}_token"] = self._tokens[token_id]
        return tokenizer, config

    def ends(self) -> list[int]:
        ends = [self._id_of(key) for key in ("eos", "eot", "eom")]
        # In gpt-oss's format, <|end|> only ends one of a turn's messages.
        names = [x for x in _ENDS if x != "<|end|>" or "<|return|>" not in self._ids]
        found = [self._ids[name] for name in names if name in self._ids]
        return [n for n in ends if n is not None] + [n for n in found if self._types[n] in _WHOLE]

    def _get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        return self._file.get(f"tokenizer.ggml.{key}", kind, default)

    def _id_of(self, role: str) -> int | None:
        token_id: int = self._get(f"{role}_token_id", int, -1)
        return token_id if token_id in range(len(self._tokens)) else None

    def _sentencepiece(self) -> Converted:
        """GGUF's token types are SentencePiece's."""
        scores = self._get("scores", Annotated[list[float], self._as_many])
        if len(self._tokens) < 256:
            raise self._file.damaged("its vocabulary is too small to hold each byte")
        model = ModelProto()
        for token, score, kind in zip(self._tokens, scores, self._types, strict=False):
            model.pieces.add(piece=token, score=score, type=int(kind))
        model.trainer_spec.model_type, model.trainer_spec.byte_fallback = TrainerSpec.BPE, True
        model.trainer_spec.unk_id = self._id_of("unknown") or 0
        model.normalizer_spec.remove_extra_whitespaces = False
        scheme = self._get("metaspace.prepend_scheme", str, "always")
        has_prefix = self._get("add_space_prefix", bool, True) and scheme != "never"
        return from_sentencepiece(
            model, {"add_prefix_space": has_prefix, "legacy": scheme != "first"}
        )

    def _bpe(self, **options: Any) -> Tokenizer:
        merges = []
        for merge in self._get("merges", list[str], []):
            cut = merge.find(" ", 1)
            pair = merge[:cut], merge[cut + 1 :]
            if not all(token in self._ids for token in (*pair, "".join(pair))):
                raise self._file.damaged(f"its vocabulary has no tokens to merge {merge!r:.80}")
            merges.append(pair)
        return Tokenizer(BPE(self._ids, merges, **options))

    def _byte_level(self) -> Converted:
        if (name := self._get("pre", str, "default")) not in _PATTERNS:
            raise self._file.unsupported(f"the pre-tokenizer {name!r:.40}")
        is_like_llama3 = name in f"{_LIKE_LLAMA3} {_LIKE_TEKKEN}".split()
        tokenizer = self._bpe(ignore_merges=is_like_llama3)
        if self._get("normalizer.nfc", bool, False):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(x), "isolated") for x in _PATTERNS[name]]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer, {"add_bos_token": is_like_llama3}

    def _gemma4(self) -> Converted:
        tokenizer = self._bpe(byte_fallback=True)
        tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
        return tokenizer, {}
