"""Chat templates, rendered in a sandbox that offers what transformers' does."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from octavo.config.settings import read_user_text
from octavo.diagnostics.errors import BadRequest, OctavoError
from octavo.text.controls import unescape

Message = dict[str, Any]

_END_MARK = "\ue000octavo\ue000"


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks text for training. Here it only groups."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter sorts keys and escapes for HTML.
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def read_template_file(path: Path) -> str:
    """Checked now, so that a mistake does not wait for the model to load."""
    return ChatTemplate(read_user_text(path), {}, str(path)).source


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], origin: str) -> None:
        self.source, self._special_tokens = source, special_tokens
        environment = _environment()
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise OctavoError(f"{origin}, line {error.lineno}: {error.message}") from error
        tree = environment.parse(source)
        names = tree.find_all(jinja2.nodes.Name)
        self.variables = {node.name for node in names if node.ctx == "load"}
        self.literals = {node.data for node in tree.find_all(jinja2.nodes.TemplateData)} | {
            node.value for node in tree.find_all(jinja2.nodes.Const) if isinstance(node.value, str)
        }
        if "messages" not in self.variables:
            raise OctavoError(f"{origin} is not a chat template: it never uses `messages`.")

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        try:
            return self._template.render(self._special_tokens | variables, messages=messages)
        except Exception as error:  # a template is a program, and fails as programs do
            raise BadRequest(
                f"The chat template refused the messages: {unescape(str(error))}", param="messages"
            ) from error

    def render_unfinished(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Up to the end of the last message's text, for the model to continue."""
        marked = messages[-1] | {"content": (messages[-1]["content"] or "") + _END_MARK}
        text, mark, _ = self.render([*messages[:-1], marked], variables).rpartition(_END_MARK)
        if not mark:
            raise BadRequest(
                "The chat template drops the final message.", param="continue_final_message"
            )
        return text
