"""The `octavo` command. Each subcommand imports what it needs, so that all start quickly."""

import contextlib
import dataclasses
import functools
import inspect
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from octavo.cli.options import SettingsCommand, options_for
from octavo.config.loading import load_models
from octavo.config.settings import Settings, read_user_text
from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import about_model, configure_logging

log = logging.getLogger(__name__)

# For this process and all that it starts.
_QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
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


def _command(run: Callable[..., None]) -> click.Command:
    """A subcommand whose first parameter is one model's `settings`, or several `models`."""
    takes_several = "models" in inspect.signature(run).parameters

    @functools.wraps(run)
    def command(config: Path | None, flags: dict[str, object], **values: Any) -> None:
        configure_logging("text")
        with _ending_on_errors():
            models = load_models(flags, os.environ, config)
            configure_logging(models[0].log_format, models[0].log_level)
            if not takes_several and len(models) > 1:
                raise OctavoError(f"{run.__name__} takes one model. Name it, even with --config.")
            run(models if takes_several else models[0], **values)

    return main.command(cls=SettingsCommand)(command)


@contextlib.contextmanager
def _ending_on_errors() -> Iterator[None]:
    try:
        yield
    except OctavoError as error:
        log.error("%s", error)
        sys.exit(1)


@_command
def serve(models: list[Settings]) -> None:
    """Serve MODEL, a Hugging Face id or a folder, or several at one address."""
    for number in signal.SIGTERM, signal.SIGINT:  # until the server has its own handlers
        signal.signal(number, lambda *_: sys.exit(0))
    from octavo.gateway import server

    server.serve(models)


@_command
@click.option(
    "-i",
    "--input-file",
    type=click.Path(path_type=Path),
    required=True,
    help="Requests in OpenAI's batch format, one on each line.",
)
@click.option(
    "-o",
    "--output-file",
    type=click.Path(path_type=Path),
    required=True,
    help="Where the results go. If it has some already, the run goes on from there.",
)
def run_batch(models: list[Settings], input_file: Path, output_file: Path) -> None:
    """Run a file of requests through MODEL, or several, with no server."""
    from octavo.cli.batch import runner

    runner.run_batch(models, input_file, output_file)


@_command
def check(models: list[Settings]) -> None:
    """Say which back end, formats, threads, memory and tool-call format would be used, and why."""
    from octavo.cli.check import report

    click.echo(report(models))


@_command
def prepare(models: list[Settings]) -> None:
    """Download, convert and compile MODEL into the cache, so that serving starts quickly."""
    from octavo.backends.budget import share_memory
    from octavo.backends.choice import choose_backend

    for settings in share_memory(models, may_download=True):
        with about_model(settings.log_label):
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


@main.group()
def cache() -> None:
    """See and remove converted models."""


def _cache_command(run: Callable[..., None]) -> click.Command:
    @functools.wraps(run)
    def command(config: Path | None, cache_dir: str | None, **values: Any) -> None:
        configure_logging("text")
        with _ending_on_errors():
            (settings,) = load_models({"model": "any", "cache_dir": cache_dir}, os.environ, config)
            run(settings.cache_dir, **values)

    return cache.command(run.__name__.split("_")[0], params=options_for(["cache_dir"]))(command)


@_cache_command
def list_entries(cache_dir: Path) -> None:
    """Show each entry's model, size and last use."""
    from octavo.cli import cache

    cache.show(cache_dir)


@_cache_command
@click.option(
    "--unused-days",
    type=click.FloatRange(0),
    metavar="N",
    help="Also remove entries that have not been used for so many days.",
)
def prune_entries(cache_dir: Path, unused_days: float | None) -> None:
    """Remove entries that were replaced or left unfinished, or whose model is gone."""
    from octavo.cli import cache

    cache.prune(cache_dir, unused_days)


@_cache_command
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
def remove_entries(cache_dir: Path, names: tuple[str, ...]) -> None:
    """Remove all entries for MODEL. Its folder or download is not touched."""
    from octavo.cli import cache

    cache.remove(cache_dir, names)
