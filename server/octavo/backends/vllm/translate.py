"""Octavo's messages in vLLM's terms, and back."""

import heapq
from collections.abc import Iterable

from vllm.logprobs import Logprob
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from octavo.backends.vllm.grammars import structured_outputs
from octavo.protocol.messages import Delta, Logprobs, Request, Sampling

_Row = dict[int, Logprob]

_LEAST_TOP_P = 1e-9  # vLLM refuses zero
_IMPOSSIBLE = -9999.0  # for tokens that a grammar forbids: JSON has no infinity


def sampling_params(sampling: Sampling) -> SamplingParams:
    constraint = sampling.constraint
    return SamplingParams(
        max_tokens=max(1, sampling.max_tokens),  # vLLM cannot only score; `delta_of` drops it
        min_tokens=sampling.min_tokens,
        temperature=sampling.temperature,
        top_p=max(_LEAST_TOP_P, sampling.top_p),
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        seed=sampling.seed,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias=sampling.logit_bias or None,
        stop_token_ids=list(sampling.stop_token_ids),
        ignore_eos=True,  # the gateway has put the model's end tokens among the stops
        logprobs=sampling.logprobs,
        prompt_logprobs=sampling.logprobs if sampling.with_prompt_logprobs else None,
        structured_outputs=constraint and structured_outputs(constraint),
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def delta_of(request: Request, output: RequestOutput) -> Delta:
    sampling, (choice,) = request.sampling, output.outputs
    delta = Delta(request.id, cached_tokens=output.num_cached_tokens or 0)
    if choice.finish_reason not in (None, "stop", "length"):
        delta.finish_reason, delta.error = "error", f"vLLM gave up: {choice.finish_reason}."
        return delta
    if output.prompt_logprobs:  # they come at once, with nothing for the first token
        delta.prompt_logprobs = _scores(request.prompt[1:], output.prompt_logprobs[1:], sampling)
    if not sampling.max_tokens:
        delta.finish_reason = choice.finish_reason and "length"
        return delta
    delta.token_ids, delta.finish_reason = list(choice.token_ids), choice.finish_reason
    if choice.logprobs:
        delta.logprobs = _scores(delta.token_ids, choice.logprobs, sampling)
    return delta


def _scores(tokens: list[int], rows: Iterable[_Row | None], sampling: Sampling) -> list[Logprobs]:
    """Each of vLLM's rows has the token itself beside the best ones."""
    scores = []
    for token, row in zip(tokens, rows, strict=True):
        assert row
        logprobs = {other: max(entry.logprob, _IMPOSSIBLE) for other, entry in row.items()}
        best = heapq.nlargest(sampling.logprobs or 0, logprobs, key=logprobs.__getitem__)
        scores.append(Logprobs(logprobs[token], best, [logprobs[other] for other in best]))
    return scores
