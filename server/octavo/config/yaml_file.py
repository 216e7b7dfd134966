"""Reads the YAML file of settings. Its errors never quote the file, which may hold a key."""

import logging
import re
from pathlib import Path
from typing import Any

import yaml

from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError

log = logging.getLogger(__name__)

_TEXT_TAG = "tag:yaml.org,2002:str"
# After a name, text that YAML takes for a comment or an anchor. A real comment starts with "# ".
_SWALLOWED_VALUE = re.compile(r"[ \t]*:[ \t]+([#&]\S.*?)(?:[ \t]+#.*)?[\r\n\0]")
# In PyYAML's messages, what it quotes from the file, as opposed to YAML's own punctuation.
_QUOTED_TEXT = re.compile(r""" (['"])(?!<\w[\w ]*>'|(\\t|[-,:?\]}])')(?:\\.|.)+?\1""")


class _StrictLoader(yaml.SafeLoader):
    """Refuses repeated keys, and keeps text as it was written: YAML reads a revision 012345 as
    octal, and an API key #Zq81x as nothing."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [str(key.value).replace("-", "_") for key, _ in node.value]
        for name, (key, value) in zip(names, node.value, strict=True):
            if names.count(name) > 1:
                raise yaml.MarkedYAMLError(
                    problem=f"{name} is set twice", problem_mark=key.start_mark
                )
            if name in Settings.model_fields or name == "models":
                for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if item.tag.endswith((":int", ":float", ":bool", ":timestamp")):
                        item.tag = _TEXT_TAG
            if name == "api_key" and value.tag.endswith(":null"):
                end = key.end_mark
                if written := _SWALLOWED_VALUE.match(end.buffer, end.pointer):
                    log.warning("api_key is taken as written, with its leading %s", written[1][0])
                    value.tag, value.value = _TEXT_TAG, written[1]
        return super().construct_mapping(node, deep)


def read_config(path: Path) -> dict[object, object]:
    try:
        content = yaml.load(path.read_bytes(), _StrictLoader)
    except OSError as error:
        raise OctavoError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:  # its full text would quote the line, perhaps a key
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        problem, quotes = _QUOTED_TEXT.subn("", error.problem or "")
        advice = " Put a value that holds punctuation in single quotes." if quotes else ""
        raise OctavoError(f"{path}, line {line}: {problem}.{advice}") from None
    except yaml.YAMLError:
        raise OctavoError(f"{path} is not UTF-8 or UTF-16 text.") from None
    if not isinstance(content, dict | None):
        raise OctavoError(f"{path} must hold lines of the form `name: value`.")
    return content or {}
