"""From texts, or a query and documents, to an embedding or rerank model's tokens."""

import functools
import itertools

from octavo.protocol.messages import Text
from octavo.protocol.pooling import Pooling
from octavo.text.controls import ControlTokens
from octavo.text.template import ChatTemplate
from octavo.text.vocabulary import Vocabulary


class PoolingTokenizer:
    """Texts are cut at their end to fit a `limit`, and keep the tokens that close them."""

    def __init__(
        self, pooling: Pooling, vocabulary: Vocabulary, special_tokens: dict[str, str]
    ) -> None:
        self._pooling, self._vocabulary = pooling, vocabulary
        self._frame, self._template = functools.cache(vocabulary.frame), None
        if pooling.template:
            self._template = ChatTemplate(pooling.template, special_tokens, "The model's template")
            self._controls = ControlTokens(vocabulary, self._template.literals)

    def texts(self, texts: list[str], prompt: str, limit: int | None) -> list[Text]:
        if self._template:
            return [self._templated(prompt, {"user": text}, limit) for text in texts]
        (opening, closing), _ = self._frame(1)
        skipped = 0
        if prompt and not self._pooling.pools_prompt:
            skipped = len(opening) + len(self._encode([prompt])[0])
        room = limit and max(0, limit - len(opening) - len(closing))
        encoded = self._encode([prompt + text for text in texts])
        return [Text(opening + ids[:room] + closing, unpooled=skipped) for ids in encoded]

    def pairs(self, query: str, documents: list[str], prompt: str, limit: int | None) -> list[Text]:
        if self._template:
            contents = ({"query": query, "document": document} for document in documents)
            return [self._templated(prompt, content, limit) for content in contents]
        (opening, middle, closing), has_types = self._frame(2)
        first, *seconds = self._encode([prompt + query, *documents])
        pairs = []
        for second in seconds:
            kept = len(first), len(second)
            if limit:
                kept = _share(max(0, limit - len(opening + middle + closing)), *kept)
            start = opening + first[: kept[0]] + middle
            ids = start + second[: kept[1]] + closing
            pairs.append(Text(ids, len(ids) - len(start) if has_types else 0))
        return pairs

    def shortened(self, text: str, tokens: int) -> str:
        if len(text.encode()) < tokens:
            return text
        starts = self._vocabulary.offsets(text, add_special_tokens=False)
        return text[: starts[tokens]] if len(starts) > tokens else text

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self._pooling.lowercases:
            texts = [text.lower() for text in texts]
        if self._pooling.strips:
            texts = [text.strip() for text in texts]
        return self._vocabulary.encode_each(texts)

    def _templated(self, prompt: str, contents: dict[str, str], limit: int | None) -> Text:
        assert self._template
        by_role = {"system": prompt, **contents} if prompt else contents
        messages = [{"role": r, "content": self._controls.escape(x)} for r, x in by_role.items()]
        rendered = self._template.render(messages, {"add_generation_prompt": False})
        ids = self._controls.encode(rendered, add_special_tokens=False)
        if limit and len(ids) > limit:
            ids = ids[: max(0, limit - len(self._closing))] + self._closing
        return Text(ids)

    @functools.cached_property
    def _closing(self) -> list[int]:
        """What the template puts after the last text."""
        roles = ["user"] if self._pooling.task == "embed" else ["query", "document"]
        samples = [self._templated("a", dict.fromkeys(roles, text), None) for text in "a1"]
        ends = zip(*(reversed(sample.token_ids) for sample in samples), strict=False)
        return [token for token, _ in itertools.takewhile(lambda x: x[0] == x[1], ends)][::-1]


def _share(room: int, first: int, second: int) -> tuple[int, int]:
    """The longer text gives way first, as in the tokenizers library."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (shorter, longer) if first <= second else (longer, shorter)
