"""A model's tokenizer, and the exact bytes of each token."""

import functools
import re
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

MOST_CHARACTERS_PER_TOKEN = 32  # on average, in any real text

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE spells printable bytes as themselves, and the others with letters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def same_tokens(*tokenizer_files: Path) -> bool:
    """Apart from added ones, in which models of one family often differ."""
    distinct = {path.read_text(encoding="utf-8") for path in tokenizer_files}
    if len(distinct) == 1:
        return True
    first, *others = (Tokenizer.from_str(text).get_vocab(False) for text in distinct)
    return all(other == first for other in others)


class Vocabulary:
    def __init__(self, tokenizer_file: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(tokenizer_file))
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: n for n, token in added.items()}
        self.special_ids = frozenset(n for n, token in added.items() if token.special)
        # Decoders drop a leading space, so a token is decoded after another.
        self._lead = self.encode("a", add_special_tokens=False)
        self._lead_length = len(self.decode(self._lead))
        self.unknown_ids = self.special_ids.intersection(self.encode("\U0010fffd", False))
        self.bytes_of = functools.cache(self._bytes_of)
        self.name_of = functools.cache(self._name_of)
        word = self.encode("a a", add_special_tokens=False)
        self.adds_space = b"".join(map(self.bytes_of, word)).startswith(b" ")  # as SentencePiece

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], False, add_special_tokens)[0].ids
        return ids

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """Without special tokens."""
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts, False, False)]

    def frame(self, texts: int) -> tuple[list[list[int]], bool]:
        """The special tokens before, between and after one or two texts, and whether the second
        has a token type of its own."""
        sample = self._tokenizer.encode(*"a" * texts)
        gaps: list[list[int]] = [[]]
        for token, is_added in zip(sample.ids, sample.special_tokens_mask, strict=True):
            if is_added:
                gaps[-1].append(token)
            else:
                gaps.append([])
        return gaps[:: len(self._lead)], any(sample.type_ids)

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Between the tokens, such as BOS, that `add_special_tokens` puts around a text."""
        sample = self.encode("a", add_special_tokens=True)
        at = sample.index(self._lead[0])
        return sample[:at] + token_ids + sample[at + len(self._lead) :]

    def renamed(self, names: dict[str, str]) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows some added tokens by other names, and its added ids in ours."""
        own, other = self._tokenizer, Tokenizer(self._tokenizer.model)  # the model is shared
        for step in "normalizer", "pre_tokenizer":
            if getattr(own, step) is not None:
                setattr(other, step, getattr(own, step))
        added = own.get_added_tokens_decoder()
        for n, token in added.items():
            if name := names.get(token.content):
                added[n] = AddedToken(
                    name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
        other.add_tokens(list(added.values()))
        return other, {other.token_to_id(token.content): n for n, token in added.items()}

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where each of `encode`'s tokens starts in the text."""
        spans = self._tokenizer.encode_batch([text], False, add_special_tokens)[0].offsets
        return [start for start, _ in spans]

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0]
        return text

    def _bytes_of(self, token_id: int) -> bytes:
        text = self.decode([*self._lead, token_id])[self._lead_length :]
        if "\ufffd" in text:  # part of a character, or that very character
            piece = self._tokenizer.id_to_token(token_id)
            if match := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(match[1])
            if set(piece) <= _BYTE_OF.keys():
                return bytes(map(_BYTE_OF.__getitem__, piece))
        return text.encode()

    def _name_of(self, token_id: int) -> str:
        """A token's name in logprobs: its text, or `bytes:\\xe2\\x80` if it has none."""
        try:
            return self.bytes_of(token_id).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token_id))
