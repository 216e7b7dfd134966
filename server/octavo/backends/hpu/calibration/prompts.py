"""Reads calibration data: a prompt on each line, as plain text or as JSON."""

import itertools
import json
import logging
import os
from pathlib import Path
from typing import Any

from octavo.config.settings import read_user_text
from octavo.diagnostics.errors import OctavoError
from octavo.models.description import Model
from octavo.text.template import ChatTemplate, Message, read_template_file
from octavo.text.vocabulary import MOST_CHARACTERS_PER_TOKEN, Vocabulary

log = logging.getLogger(__name__)

_MOST_BYTES = 256 << 20
_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"

Prompt = str | list[Message]


def read_prompts(path: Path, most_prompts: int) -> dict[str, Prompt]:
    """The first prompts, each under its place in the file."""
    if os.path.isfile(path) and path.stat().st_size > _MOST_BYTES:
        raise OctavoError(f"{path} is past the limit of 256 MiB. A few hundred prompts are enough.")
    numbered = enumerate(map(str.strip, read_user_text(path).split("\n")), 1)
    filled = ((f"{path}, line {number}", line) for number, line in numbered if line)
    lines = dict(itertools.islice(filled, most_prompts))
    if not lines:
        raise OctavoError(f"{path} holds no prompts. Write one on each line.")
    if "\0" in (first := next(iter(lines.values()))):
        raise OctavoError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if path.suffix.lower() in _JSON_SUFFIXES or first.startswith("{"):
        return {place: _parse(line, place) for place, line in lines.items()}
    return dict(lines)


def _parse(line: str, place: str) -> Prompt:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise OctavoError(
            f"{place} is not JSON ({error.msg}). JSON Lines has one whole object on each line."
        ) from None
    match record:
        case {"messages": [_, *_] as messages} if all(map(_is_message, messages)):
            return list(messages)
        case {"prompt": str(text)} | {"text": str(text)} if text.strip():
            return text
        case {"question": str(question)}:  # the columns of Intel's data set
            system = record.get("system_prompt")
            opening = [{"role": "system", "content": system}] if system else []
            return [*opening, {"role": "user", "content": question}]
    raise OctavoError(
        f'{place} has no prompt. Give "prompt", "text" or "question" as a string, or "messages" '
        'as a list of objects with "role" and "content" strings.'
    )


def _is_message(message: Any) -> bool:
    match message:
        case {"role": str(), "content": str()} | {"role": str(), "tool_calls": list()}:
            return True
    return False


def tokenize(
    prompts: dict[str, Prompt], model: Model, template_file: Path | None, most_tokens: int
) -> list[list[int]]:
    """As the server would, but a prompt that is too long is cut."""
    vocabulary, description = Vocabulary(model.tokenizer_file), model.description
    source = description.chat_templates.get("default")
    source = read_template_file(template_file) if template_file else source
    template = source and ChatTemplate(source, description.special_tokens, "The chat template")
    encoded = []
    for place, prompt in prompts.items():
        if isinstance(prompt, str):
            text = prompt
        elif not template:
            raise OctavoError(
                f"{place} is a chat, but the model has no chat template. "
                "Use plain text, or set --chat-template."
            )
        else:
            try:
                text = template.render(prompt, {"add_generation_prompt": True})
            except OctavoError as error:
                raise OctavoError(f"{place}: {error}") from error
        # JSON can spell half a surrogate pair, which no tokenizer takes.
        text = text[: most_tokens * MOST_CHARACTERS_PER_TOKEN].encode(errors="replace").decode()
        encoded.append(vocabulary.encode(text, add_special_tokens=isinstance(prompt, str)))
    if cut := sum(len(tokens) > most_tokens for tokens in encoded):
        log.warning("%d prompts were cut to %d tokens (--max-model-len)", cut, most_tokens)
    return [tokens[:most_tokens] for tokens in encoded]
