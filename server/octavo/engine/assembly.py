"""Puts an engine together around an executor, and warms it up."""

from octavo.engine import sampling_kernels
from octavo.engine.engine import PagedEngine
from octavo.engine.grammar import GrammarCompiler
from octavo.engine.interfaces import Executor
from octavo.engine.speculation import PromptLookup
from octavo.messages import Request, Sampling
from octavo.models.description import Model
from octavo.settings import Settings
from octavo.simd.compiler import cache_machine_code


def assemble_engine(
    executor: Executor, settings: Settings, model: Model, max_model_len: int, step_tokens: int
) -> PagedEngine:
    description = model.description
    cache_machine_code(settings.cache_dir, *sampling_kernels.ENTRIES)
    engine = PagedEngine(
        executor,
        GrammarCompiler(model.tokenizer_file, description.vocab_size, description.eos_token_ids),
        vocab_size=description.vocab_size,
        max_model_len=max_model_len,
        max_running=settings.max_num_seqs,
        step_tokens=step_tokens,
        lookup=PromptLookup() if settings.speculation == "lookup" else None,
    )
    # Loads the kernels and pages the weights in, so that the first request is as quick as any.
    engine.add(Request(-1, [0], Sampling(max_tokens=1, logprobs=1)))
    while engine.has_work():
        engine.step()
    return engine
