"""Subcommands that take models and a flag for each setting, as Octavo or other servers spell it."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import ByteSize, SecretStr
from pydantic.fields import FieldInfo

from octavo.config.foreign_flags import find_foreign
from octavo.config.settings import Settings, flag_name

_FLAG = re.compile(r"--?[A-Za-z]")  # not a negative number
_METAVARS = {Path: "PATH", ByteSize: "SIZE", SecretStr: "KEY", int: "N", float: "X", dict: "JSON"}
_GROUP_OF = {
    name: group.__doc__
    for group in Settings.__bases__
    for name in group.model_fields  # type: ignore[attr-defined]
}


class SettingsCommand(click.Command):
    """Its callback gets `config`, and in `flags` the models and all flags but the command's own."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.params.append(click.Argument(["model"], nargs=-1))
        self.params += options_for(name for name in _GROUP_OF if name != "model")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        takes_value = {
            name: not option.is_flag
            for option in self.get_params(ctx)
            if isinstance(option, click.Option)
            for name in option.opts + option.secondary_opts
        }
        own, foreign = _sort_arguments(args, takes_value)
        rest = super().parse_args(ctx, own)
        ctx.params["flags"] = foreign | {name: ctx.params.pop(name) for name in _GROUP_OF}
        return rest

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for option in self.get_params(ctx):
            if record := isinstance(option, click.Option) and option.get_help_record(ctx):
                sections.setdefault(_GROUP_OF.get(option.name or "") or "Options", []).append(
                    record
                )
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def options_for(names: Iterable[str]) -> list[click.Parameter]:
    """--config, and these settings' flags."""
    config = click.Option(
        ["--config"],
        type=click.Path(path_type=Path),
        envvar="OCTAVO_CONFIG",
        help="A YAML file of settings. Flags and OCTAVO_* variables win over it.",
    )
    return [config, *(_option(name, Settings.model_fields[name]) for name in names)]


def _option(name: str, field: FieldInfo) -> click.Option:
    if field.annotation is bool:
        switch = f"{flag_name(name)}/{flag_name('no_' + name)}"
        return click.Option([switch], default=None, help=field.description)
    has_default = isinstance(field.default, str | int | float)
    return click.Option(
        [flag_name(name)],
        metavar=_metavar(field),
        multiple=name == "served_model_name",
        help=f"{field.description}{f' Default: {field.default}.' if has_default else ''}",
    )


def _metavar(field: FieldInfo) -> str:
    kinds = list(_types_in(field.annotation))
    literals = (get_args(kind) for kind in kinds if get_origin(kind) is Literal)
    if choices := field.examples or next(literals, None):
        return f"[{'|'.join(choices)}]"
    return next((text for kind, text in _METAVARS.items() if kind in kinds), "TEXT")


def _types_in(annotation: Any) -> Iterator[Any]:
    yield from (annotation, get_origin(annotation))
    for part in get_args(annotation):
        yield from _types_in(part)


def _sort_arguments(
    args: list[str], takes_value: dict[str, bool]
) -> tuple[list[str], dict[str, object]]:
    """The arguments for click, and the flags that it would refuse one at a time."""
    own: list[str] = []
    foreign: dict[str, object] = {}
    runs: list[tuple[str, list[str]]] = [("", [])]  # of bare words, each after the flag before it
    rest = args[::-1]
    while rest:
        if (word := rest.pop()) == "--":
            runs.append(("", rest[::-1]))
            break
        if not _FLAG.match(word):
            runs[-1][1].append(word)
            continue
        name, has_value, value = word.partition("=")
        if (name := name.replace("_", "-")) in takes_value:
            own.append(name + has_value + value)
            own += [rest.pop()] if takes_value[name] and rest and not has_value else []
            runs.append((name, []))
            continue
        flag = find_foreign(name)
        if not has_value:
            is_next = (not flag or flag.takes_value) and rest and not _FLAG.match(rest[-1])
            value = rest.pop() if is_next else "true"
        meaning = flag and flag.translate(value)
        if meaning and "model" in meaning:
            runs += [("", [value]), (name, [])]
            continue
        foreign[name] = value
        runs.append((name, []) if meaning is not None else ("refused", []))
    return own + _models_and_names([run for run in runs if run[1] and run[0] != "refused"]), foreign


def _models_and_names(runs: list[tuple[str, list[str]]]) -> list[str]:
    """Models stand together. A word elsewhere is one more of vLLM's names, or else a mistake."""
    names: list[str] = []
    if len(runs) > 1:
        names = [word for flag, words in runs if flag == "--served-model-name" for word in words]
        runs = [run for run in runs if run[0] != "--served-model-name"]
    if len(runs) > 1:  # not quoted, since it may be a second API key
        place = f" after {runs[1][0]}" if runs[1][0] else ""
        raise click.UsageError(f"There is an extra word{place}. Name the models side by side.")
    models = ["--", *runs[0][1]] if runs else []
    return [f"--served-model-name={name}" for name in names] + models
