"""Built-in texts, each a document and a chat. Weights are balanced on the calibration text, and
measured on the evaluation text, so that the figure is what a user's own text would give."""

import contextlib
import tomllib
from collections.abc import Callable
from datetime import date
from importlib.resources import files
from typing import Any, NamedTuple

from octavo.diagnostics.errors import OctavoError
from octavo.models.description import Model
from octavo.protocol.messages import Text
from octavo.text.pooling import PoolingTokenizer
from octavo.text.template import ChatTemplate
from octavo.text.vocabulary import Vocabulary

_MOST_TOKENS = 384  # of each sequence
_TODAY = date(2026, 5, 14)  # for templates that show it: the same model gets the same weights


class Passage(NamedTuple):
    tokens: list[int]
    # The positions at which a server would sample. Models are not trained to predict a template
    # or a user's words, and the slightest rounding changes what they make of those.
    sampled: list[int]


def sample_text() -> str:
    """The evaluation text, as plain text."""
    text = _read("evaluation")
    return f"{text['document']}\n{_transcript(text['chat'])}"


def passages(model: Model, purpose: str) -> list[Passage]:
    """The document, and the chat as this model would be given it."""
    text, description, passage = _read(purpose), model.description, _passage_maker(model)
    chat, is_plain = _transcript(text["chat"]), True
    if source := description.chat_templates.get("default"):
        with contextlib.suppress(OctavoError):  # a faulty template is for the gateway to report
            template = ChatTemplate(source, description.special_tokens, "")
            variables = {"add_generation_prompt": False, "strftime_now": _TODAY.strftime}
            chat, is_plain = template.render(text["chat"], variables), False
    replies = [message["content"] for message in text["chat"] if message["role"] == "assistant"]
    document = passage(text["document"], True, [text["document"]])
    return [document, passage(chat, is_plain, replies)]


def feedback_documents(model: Model) -> list[list[int]]:
    passage = _passage_maker(model)
    return [passage(document, True, []).tokens for document in _read("feedback")["documents"]]


def _passage_maker(model: Model) -> Callable[[str, bool, list[str]], Passage]:
    description, vocabulary = model.description, Vocabulary(model.tokenizer_file)
    most = min(_MOST_TOKENS, description.context_tokens or _MOST_TOKENS)

    def passage(whole: str, add_special_tokens: bool, replies: list[str]) -> Passage:
        spans = [range(at, at + len(x)) for x in replies if (at := whole.find(x)) >= 0]
        tokens = vocabulary.encode(whole, add_special_tokens)[:most]
        offsets = vocabulary.offsets(whole, add_special_tokens)[1:most]
        sampled = [n for n, offset in enumerate(offsets) if any(offset in span for span in spans)]
        # A tokenizer may know more tokens than its model.
        return Passage([min(token, description.vocab_size - 1) for token in tokens], sampled)

    return passage


def pooling_samples(model: Model, purpose: str) -> list[Text]:
    """Paragraphs and messages to embed, or questions with answers to rerank: right and wrong."""
    text, description, pooling = _read(purpose), model.description, model.description.pooling
    assert pooling
    vocabulary = Vocabulary(model.tokenizer_file)
    tokenizer = PoolingTokenizer(pooling, vocabulary, description.special_tokens)
    messages = [message["content"] for message in text["chat"]]
    paragraphs, questions = text["document"].split("\n\n"), messages[::2]
    given = pooling.default_prompt, min(_MOST_TOKENS, description.context_tokens or _MOST_TOKENS)
    if pooling.task == "embed":
        samples = tokenizer.texts([*paragraphs, *messages], *given)
    else:
        documents = [*paragraphs[:2], *messages[1::2]]
        samples = [pair for x in questions for pair in tokenizer.pairs(x, documents, *given)]
    for sample in samples:
        sample.token_ids = [min(token, description.vocab_size - 1) for token in sample.token_ids]
    return samples


def _read(purpose: str) -> dict[str, Any]:
    return tomllib.loads(files(__name__).joinpath(f"{purpose}.toml").read_text(encoding="utf-8"))


def _transcript(messages: list[dict[str, str]]) -> str:
    return "\n".join(f"{message['role'].title()}: {message['content']}" for message in messages)
