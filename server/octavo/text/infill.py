"""Fill-in-the-middle prompts, in the tokens that each family of code models was trained with."""

from dataclasses import dataclass

from octavo.text.vocabulary import Vocabulary

# Each layout's tokens in order, with the places of the text before and after the gap.
_PREFIX, _SUFFIX = "PREFIX", "SUFFIX"
_LAYOUTS = [
    line.split()
    for line in (
        "<|fim_prefix|> PREFIX <|fim_suffix|> SUFFIX <|fim_middle|>",  # Qwen, CodeGemma, Granite 4
        "<fim_prefix> PREFIX <fim_suffix> SUFFIX <fim_middle>",  # StarCoder, Granite 3
        "<fim-prefix> PREFIX <fim-suffix> SUFFIX <fim-middle>",  # SantaCoder
        "<｜fim▁begin｜> PREFIX <｜fim▁hole｜> SUFFIX <｜fim▁end｜>",  # DeepSeek  # noqa: RUF001
        "▁<PRE> PREFIX ▁<SUF> SUFFIX ▁<MID>",  # Code Llama
        "<PRE> PREFIX <SUF> SUFFIX <MID>",
        "<|code_prefix|> PREFIX <|code_suffix|> SUFFIX <|code_middle|>",  # GLM
        "<|prefix|> PREFIX <|suffix|> SUFFIX <|middle|>",  # Falcon
        "<[fim-suffix]> SUFFIX <[fim-prefix]> PREFIX <[fim-middle]>",  # Seed-Coder
        "[SUFFIX] SUFFIX [PREFIX] PREFIX",  # Codestral
    )
]
# A middle ends as a file does in training, which is seldom how a chat's turn does.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<EOT>", "▁<EOT>", "<|fim_pad|>", "<fim_pad>"),
    *("<fim-pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>"),
)
_APART = "☺"  # which no tokenizer joins to what follows


@dataclass(frozen=True)
class Infill:
    vocabulary: Vocabulary
    layout: list[str]

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "Infill | None":
        known = vocabulary.added_ids.keys() | {_PREFIX, _SUFFIX}
        return next((cls(vocabulary, tokens) for tokens in _LAYOUTS if known >= {*tokens}), None)

    @property
    def end_ids(self) -> frozenset[int]:
        added, markers = self.vocabulary.added_ids, set(self.layout) - {_PREFIX, _SUFFIX}
        return frozenset(added[token] for token in (*markers, *_ENDS) if token in added)

    def encode_suffix(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts at the start of a text."""
        lead = _APART * self.vocabulary.adds_space
        return self.vocabulary.encode(lead + text, False)[
            len(self.vocabulary.encode(lead, False)) :
        ]

    def prompt(self, prefix: list[int], suffix: list[int], most_tokens: int | None) -> list[int]:
        """Over `most_tokens`, what is farthest from the gap goes."""
        if most_tokens is not None:
            room = max(0, most_tokens - len(self.layout) + 2)
            suffix = suffix[: max(room // 2, room - len(prefix))]
            prefix = prefix[max(0, len(prefix) + len(suffix) - room) :]
        added, texts = self.vocabulary.added_ids, {_PREFIX: prefix, _SUFFIX: suffix}
        return [
            n for part in self.layout for n in (texts[part] if part in texts else [added[part]])
        ]
