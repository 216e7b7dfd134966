"""The `octavo` command. Each subcommand imports what it needs, so that all start quickly."""

import dataclasses
import functools
import json
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from octavo.config.settings import Settings, flag_name, load_settings, read_user_text
from octavo.config.vllm_flags import hint_for
from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import configure_logging

log = logging.getLogger(__name__)

# For this process and all that it starts.
_QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",  # the cores belong to the model
}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="octavo")
def main() -> None:
    """An OpenAI-compatible LLM server for machines without NVIDIA GPUs."""
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    # By an exception, so that a conversion under way is ended and cleared away.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if hint := hint_for(error.option_name):
                message = f"{error.option_name} is not a setting. {hint}"
                raise click.UsageError(message, ctx) from None
            raise


def _command(run: Callable[..., None]) -> click.Command:
    """A subcommand that takes MODEL, --config and a flag for each setting."""

    @functools.wraps(run)
    def command(config: Path | None, **values: Any) -> None:
        flags = {name: values.pop(name) for name in Settings.model_fields}
        configure_logging("text")
        try:
            settings = load_settings(flags, os.environ, config)
            configure_logging(settings.log_format)
            run(settings, **values)
        except OctavoError as error:
            log.error("%s", error)
            sys.exit(1)

    made = main.command(cls=_Command)(command)
    made.params.append(click.Argument(["model"], required=False))
    config_help = "A YAML file of settings. Flags and OCTAVO_* variables win over it."
    config_type = click.Path(path_type=Path)
    made.params.append(
        click.Option(["--config"], type=config_type, envvar="OCTAVO_CONFIG", help=config_help)
    )
    for name, field in Settings.model_fields.items():
        if field.annotation is bool:
            switch = f"{flag_name(name)}/{flag_name('no_' + name)}"
            made.params.append(click.Option([switch], default=None, help=field.description))
        elif name != "model":
            has_default = isinstance(field.default, str | int | float)
            text = (
                f"{field.description} Default: {field.default}."
                if has_default
                else field.description
            )
            made.params.append(click.Option([flag_name(name)], metavar="VALUE", help=text))
    return made


@_command
def serve(settings: Settings) -> None:
    """Serve MODEL, a Hugging Face id or a folder."""
    for number in signal.SIGTERM, signal.SIGINT:  # until the server has its own handlers
        signal.signal(number, lambda *_: sys.exit(0))
    from octavo.gateway import server

    server.serve([settings])


@_command
def check(settings: Settings) -> None:
    """Say which back end, formats, threads, memory and tool-call format would be used, and why."""
    from octavo.backends.choice import choose_backend
    from octavo.text.prompt import Prompter
    from octavo.text.template import ChatTemplate, read_template_file
    from octavo.text.vocabulary import Vocabulary

    override = settings.chat_template and read_template_file(settings.chat_template)
    backend = choose_backend(settings)
    model, facts = backend.model, {"Model": settings.model, **backend.plan.reasons}
    templates = model.description.chat_templates
    if source := override or templates.get("tool_use") or templates.get("default"):
        template = ChatTemplate(source, model.description.special_tokens, "The chat template")
        vocabulary = Vocabulary(model.tokenizer_file)
        facts |= Prompter(template, vocabulary, model.description.eos_token_ids).summary
    for subject, reason in facts.items():
        click.echo(f"{subject + ':':<17}{reason}")


@_command
def prepare(settings: Settings) -> None:
    """Download, convert and compile MODEL into the cache, so that serving starts quickly."""
    from octavo.backends.choice import choose_backend

    choose_backend(settings).prepare()
    log.info("%s is ready in %s", settings.model, settings.cache_dir)


@_command
@click.option("--data", type=click.Path(path_type=Path), help="A text file to measure on.")
@click.option(
    "--tokens", type=click.IntRange(2), default=1024, help="How much of it. Default: 1024."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def quality(settings: Settings, data: Path | None, tokens: int, as_json: bool) -> None:
    """Measure what the chosen formats, or else all of them, cost against the unquantized MODEL."""
    from octavo.backends.plan import size_text
    from octavo.cli.quality import measure
    from octavo.quality.texts import sample_text

    used, rows = measure(settings, read_user_text(data) if data else sample_text(), tokens)
    if as_json:
        click.echo(json.dumps({"tokens": used, "rows": [dataclasses.asdict(row) for row in rows]}))
        return
    width = max(9, *(len(row.weights) + 2 for row in rows))
    line = functools.partial("{:<{width}}{:<10}{:>8}{:>11}{:>12}{:>13}{:>19}".format, width=width)
    click.echo(f"On {used} tokens. The first row is the reference.")
    click.echo(
        line(
            "Weights",
            "KV cache",
            "KL",
            "Top token",
            "Perplexity",
            "Weight size",
            "Cache bytes/token",
        )
    )
    for row in rows:
        figures = f"{row.kl:.5f}", f"{row.top_token_agreement:.1%}", f"{row.perplexity:.3f}"
        sizes = size_text(row.weight_bytes), row.cache_bytes_per_token
        click.echo(line(row.weights, row.kv_cache_dtype, *figures, *sizes))


@_command
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    required=True,
    help="Prompts like those you will serve, one on each line: text or JSON Lines.",
)
@click.option("--prompts", type=click.IntRange(1), default=512, help="How many. Default: 512.")
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    help="The folder for the results. Default: calibration/ and the model's name.",
)
@click.option(
    "--unify-to",
    "--expand-to",
    "cards",
    type=click.IntRange(1),
    help="Also write them for this many cards: fewer or, with expert parallelism, more.",
)
def calibrate(
    settings: Settings, data: Path, prompts: int, output: Path | None, cards: int | None
) -> None:
    """Measure MODEL's ranges on a Gaudi card, and print the config that serves it in FP8."""
    from octavo.backends.hpu.calibration import run
    from octavo.backends.hpu.calibration.prompts import read_prompts
    from octavo.cli.measuring import generate

    output = output or Path("calibration", Path(settings.model).resolve().name)
    config = run.calibrate(settings, read_prompts(data, prompts), output, cards, generate)
    log.info("Calibrated. Serve with --quant-config %s", config)
    click.echo(config)
