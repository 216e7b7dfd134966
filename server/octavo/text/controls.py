"""Control tokens come from the chat template alone, never from users' text.

A control token that overlaps users' text has its first or last character there, or else holds all
of that text. So before rendering, a mark goes after each such character and text. It lasts through
whatever a template does to strings, and a token that it touches is known not to be the template's.
"""

import functools
import secrets
from collections.abc import Collection
from typing import Any

import regex

from octavo.text.vocabulary import Vocabulary

# Digits are the same after `tojson`, `repr` and `upper`. No end of the mark is also its start.
_MARK = "9" + "".join(secrets.choice("012345678") for _ in range(15))

_BRACKETED = regex.compile(r"[<\[]\S+[>\]]")
_HTML_TAG = regex.compile(r"</?(?!think>)([a-z]+|h\d)>")
_PUNCTUATION = regex.compile(r"[^\w\s]")


def unescape(text: str) -> str:
    return text.replace(_MARK, "")


def _is_marker(token: str, template_text: str, adds_html: bool) -> bool:
    """Tokenizers add `<think>`, and Phi-3's `</s>`, just as they add words, indents and HTML."""
    if _BRACKETED.fullmatch(token) and not (adds_html and _HTML_TAG.fullmatch(token)):
        return True
    return len(token) > 2 and bool(_PUNCTUATION.search(token)) and token in template_text


def _middles(tokens: Collection[str], literals: Collection[str]) -> set[str]:
    """What would make a token between two of a template's strings, as in `'<' ~ key ~ '>'`."""
    longest = max(map(len, tokens), default=0)
    ends = {text[-n:] for text in literals for n in range(1, longest)}
    starts = {text[:n] for text in literals for n in range(1, longest)}
    return {
        token[start:end]
        for token in tokens
        for start in range(1, len(token))
        if token[:start] in ends
        for end in range(start + 1, len(token))
        if token[end:] in starts
    }


class ControlTokens:
    def __init__(self, vocabulary: Vocabulary, literals: Collection[str]) -> None:
        """`literals` are the strings in the template's source."""
        self._vocabulary, template_text = vocabulary, "\n".join(literals)
        adds_html = "<table>" in vocabulary.added_ids  # as Gemma's does
        self._id_of = {
            token: n
            for token, n in vocabulary.added_ids.items()
            if token.strip()
            and (n in vocabulary.special_ids or _is_marker(token, template_text, adds_html))
        }
        self._ids = frozenset(self._id_of.values()) - vocabulary.unknown_ids
        self._middles = _middles(self._id_of, literals)
        edges = {token[at] for token in self._id_of for at in (0, -1)}
        self._marked = [  # marking every letter would change words that templates look for
            *filter(_PUNCTUATION.match, edges),
            *(token for token in self._id_of if not _PUNCTUATION.match(token[-1])),
        ]
        longest_first = sorted(self._id_of, key=len, reverse=True)
        any_token = "|".join(map(regex.escape, longest_first)) or "(?!)"
        self._unmarked = regex.compile(f"({any_token})(?!{_MARK})")

    def escape(self, value: Any) -> Any:
        """Users' text, or JSON with any in its keys and values, made ready for a template."""
        if isinstance(value, str):
            if (core := value.strip()) in self._middles:
                return value.replace(core, core + _MARK)
            for text in self._marked:
                value = value.replace(text, text + _MARK)
        elif isinstance(value, list):
            return list(map(self.escape, value))
        elif isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def encode(self, rendered: str, add_special_tokens: bool) -> list[int]:
        """The tokenizer's own ids, unless it would find control tokens in what was escaped."""
        parts = self._unmarked.split(rendered, concurrent=True)
        text, written = unescape(rendered), len(parts) // 2
        ids = self._vocabulary.encode(text, add_special_tokens=False)
        is_spelled = len(self._unmarked.findall(text, concurrent=True)) > written
        if is_spelled or sum(map(self._ids.__contains__, ids)) > written:  # or normalized into one
            ids = self._encode_apart(parts)
        return self._vocabulary.with_special_tokens(ids) if add_special_tokens else ids

    def _encode_apart(self, parts: list[str]) -> list[int]:
        """In one pass, since SentencePiece treats the start of a text differently."""
        tokenizer, real_ids = self._with_aliases
        text = "".join(_alias(part) if n % 2 else unescape(part) for n, part in enumerate(parts))
        ids = []
        for n in tokenizer.encode_batch_fast([text])[0].ids:
            if n in real_ids:
                ids.append(real_ids[n])
            elif n in self._ids:  # an ordinary piece of the vocabulary too
                letters = tokenizer.id_to_token(n)
                ids += [piece.id for one in letters for piece in tokenizer.model.tokenize(one)]
            else:
                ids.append(n)
        return ids

    @functools.cached_property
    def _with_aliases(self) -> tuple[Any, dict[int, int]]:
        return self._vocabulary.renamed({token: _alias(token) for token in self._id_of})


def _alias(token: str) -> str:
    """A name that users' text cannot hold once it is unescaped."""
    return f"\0{_MARK}{token}\0"
