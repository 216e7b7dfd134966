"""`octavo quality`: what each number format costs, against the unquantized model."""

import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from octavo.backends.choice import choose_backend
from octavo.backends.paged import Loaded, PagedBackend
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.engine.cache.manager import BlockTable, CacheManager
from octavo.engine.interfaces import Batch, Logits
from octavo.models.description import Model, open_model
from octavo.quality.fidelity import Fidelity
from octavo.text.vocabulary import MOST_CHARACTERS_PER_TOKEN, Vocabulary

log = logging.getLogger(__name__)

_CHUNK_TOKENS = 64


@dataclass(frozen=True)
class Row:
    weights: str
    kv_cache_dtype: str
    kl: float
    top_token_agreement: float
    perplexity: float
    weight_bytes: int
    cache_bytes_per_token: int


def measure(settings: Settings, text: str, most_tokens: int) -> tuple[int, list[Row]]:
    """How many tokens were used, and a row for each format. The first is the unquantized model."""
    # Making the hpu back end would demand measurements, which a user may not have yet.
    if settings.backend == "hpu" or (settings.backend == "auto" and settings.gaudi_device):
        return _measure_gaudi(settings, text, most_tokens)
    backend = choose_backend(settings, may_read_from_disk=True)
    if not isinstance(backend, PagedBackend):
        raise OctavoError("`octavo quality` needs --backend cpu, openvino or hpu.")
    tokens = _tokenize(backend.model, text, most_tokens)

    rows: list[Row] = []
    shape = len(tokens) - 1, backend.model.description.vocab_size
    with tempfile.TemporaryFile() as file:
        reference = np.memmap(file, np.float32, "w+", shape=shape)
        for change in _variants(backend):
            fixed = {"backend": backend.name, "max_model_len": len(tokens), "max_num_seqs": 1}
            variant = settings.model_copy(
                update=fixed | change | {"max_num_batched_tokens": _CHUNK_TOKENS}
            )
            try:
                loaded = type(backend)(variant, backend.model, backend.host).load()
            except OctavoError as error:
                if not rows or _has_chosen(settings):
                    raise
                log.warning("Left out: %s", error)
                continue
            fidelity = Fidelity()
            for start, logits in _score(loaded, tokens[:-1]):
                expected = reference[start : start + len(logits)]
                if not rows:
                    expected[:] = logits
                fidelity.add(expected, logits, tokens[start + 1 :])
            loaded.executor.shutdown()
            figures = fidelity.kl, fidelity.agreement, fidelity.perplexity
            rows.append(
                Row(
                    variant.weights,
                    variant.kv_cache_dtype,
                    *figures,
                    loaded.weight_bytes,
                    loaded.token_bytes,
                )
            )
    return len(tokens), rows


def _measure_gaudi(settings: Settings, text: str, most_tokens: int) -> tuple[int, list[Row]]:
    if _has_chosen(settings):
        raise OctavoError(
            "On Gaudi, INC's config or the checkpoint decides the formats. "
            "Drop --weights and --kv-cache-dtype."
        )
    model = open_model(settings)
    tokens = _tokenize(model, text, most_tokens)
    from octavo.backends.hpu import simulation

    log.info("Simulating the linear layers on this CPU. FP8 attention on a card adds more error")
    rows: list[Row] = []
    for label, network in simulation.variants(settings, model, tokens):
        logits, *sizes = simulation.score(network, tokens[:-1])
        del network  # before the next one is loaded
        if not rows:
            reference = logits
        fidelity = Fidelity()
        fidelity.add(reference, logits, tokens[1:])
        figures = fidelity.kl, fidelity.agreement, fidelity.perplexity
        rows.append(Row(label, "bf16", *figures, *sizes))
    return len(tokens), rows


def _tokenize(model: Model, text: str, most_tokens: int) -> list[int]:
    tokens = Vocabulary(model.tokenizer_file).encode(
        text[: most_tokens * MOST_CHARACTERS_PER_TOKEN], add_special_tokens=True
    )
    tokens = tokens[: min(most_tokens, model.description.context_tokens or most_tokens)]
    if len(tokens) < 2:
        raise OctavoError("The text is too short to measure anything on.")
    return tokens


def _has_chosen(settings: Settings) -> bool:
    return bool({"weights", "kv_cache_dtype"} & settings.model_fields_set)


def _variants(backend: PagedBackend) -> list[dict[str, object]]:
    """The reference, the settings as given and, unless formats were chosen, each by itself."""
    exact = backend.unquantized
    if _has_chosen(backend.settings):
        return [exact, {}]
    both = {name: exact[name] for name in ("weights", "kv_cache_dtype")}
    alone = [both | {"weights": name} for name in backend.weight_formats]
    alone += [both | {"kv_cache_dtype": name} for name in backend.cache_formats]
    return [exact, {}, *(change for change in alone if change != both)]


def _score(loaded: Loaded, tokens: list[int]) -> Iterator[tuple[int, Logits]]:
    executor = loaded.executor
    cache = CacheManager(executor, _CHUNK_TOKENS)
    table = cache.open(lambda block: block.to_bytes(4), 0, 0)
    assert isinstance(table, BlockTable)
    for start in range(0, len(tokens), _CHUNK_TOKENS):
        cache.reserve(table, len(tokens))
        part = tokens[start : start + _CHUNK_TOKENS]
        chunk = cache.chunk(table, part, start, range(len(part)), len(tokens))
        yield start, executor.forward(Batch.of([chunk], executor.block_tokens))
        cache.commit(table, start + len(part))
