"""/v1/completions"""

from dataclasses import dataclass

from fastapi import Response

from octavo.diagnostics.errors import BadRequest
from octavo.gateway.api.chunks import ChoicesDialect
from octavo.gateway.api.completions_input import CompletionRequest, PromptEncoder
from octavo.gateway.api.routing import TheService, make_router
from octavo.gateway.exchange import Exchange, Json
from octavo.gateway.generation import Piece
from octavo.gateway.served_model import ServedModel
from octavo.protocol.messages import Logprobs
from octavo.text.detokenizer import Detokenizer, TextOptions

router = make_router()


@dataclass(frozen=True)
class _Echo:
    text: str
    offsets: list[int]


class _Completion(ChoicesDialect):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest, model: ServedModel) -> None:
        super().__init__(model.name, body.stream_options)
        if body.best_of not in (None, body.n):
            raise BadRequest("best_of is supported only when it equals n.", param="best_of")
        if body.token_limit == 0 and not body.echo:
            raise BadRequest("max_tokens may be 0 only with echo.", param="max_tokens")
        self._body, self._vocabulary = body, model.vocabulary
        self._echoes: list[_Echo] = []
        self.jobs = []
        constraint = body.checked(body.constraint(min(body.reply_tokens, model.max_len)))
        encoder = PromptEncoder(body, model)
        alternatives, scored = body.alternatives(body.logprobs), 0
        scores_prompt = body.scores_prompt or (body.echo and body.logprobs is not None)
        for prompt in body.prompts:
            ids, is_whole = encoder.encode(prompt)
            limit = model.reply_limit(len(ids), body.reply_tokens, None, "prompt")
            model.check_ids(ids, "prompt")
            scored += scores_prompt * len(ids)
            body.check_scored(scored, alternatives)
            self.jobs += body.jobs(
                model,
                ids,
                limit,
                logprobs=alternatives,
                constraint=constraint,
                with_prompt_logprobs=scores_prompt,
                more_ends=encoder.end_ids,
            )
            self._echoes.append(
                self._echo(prompt if is_whole else ids) if body.echo else _Echo("", [])
            )

    def _echo(self, prompt: str | list[int]) -> _Echo:
        if isinstance(prompt, str):
            return _Echo(prompt, self._vocabulary.offsets(prompt, self._body.add_special_tokens))
        detokenizer, offsets, parts = Detokenizer(self._vocabulary, TextOptions()), [], []
        for token in prompt:
            offsets.append(detokenizer.length)
            parts.append(detokenizer.add(token))
        return _Echo("".join(parts) + detokenizer.finish(), offsets)

    def choice(self, piece: Piece, is_whole: bool) -> Json | None:
        echo, text = self._echoes[piece.index // self._body.n], piece.text
        rows: list[tuple[int, Logprobs | None, int]] = []
        if self._body.echo and self.begins(piece):
            text = echo.text + text
            if self._body.logprobs is not None:
                scores = None, *piece.prompt_logprobs
                rows += zip(self.jobs[piece.index].prompt, scores, echo.offsets, strict=True)
        rows += [(token.id, token.score, len(echo.text) + token.offset) for token in piece.tokens]
        if not (text or rows or piece.finish_reason):
            return None
        return {
            "index": piece.index,
            "text": text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(rows),
            "finish_reason": piece.finish_reason,
        } | self._body.prompt_scores(
            self._vocabulary, self.jobs[piece.index].prompt, piece.prompt_logprobs
        )

    def _logprobs(self, rows: list[tuple[int, Logprobs | None, int]]) -> Json:
        name_of = self._vocabulary.name_of

        def alternatives(token: int, score: Logprobs) -> dict[str, float]:
            best: dict[str, float] = {}
            for other, logprob in zip(
                score.top_ids[: self._body.logprobs], score.top_logprobs, strict=False
            ):
                best.setdefault(name_of(other), logprob)  # where names clash, the likelier stays
            best.setdefault(name_of(token), score.logprob)
            return best

        return {
            "tokens": [name_of(token) for token, _, _ in rows],
            "token_logprobs": [score and score.logprob for _, score, _ in rows],
            "top_logprobs": [score and alternatives(token, score) for token, score, _ in rows],
            "text_offset": [offset for _, _, offset in rows],
        }


@router.post("/v1/completions")
async def create_completion(body: CompletionRequest, service: TheService) -> Response:
    """Continue one or more prompts, given as text or token ids."""
    sequences = len(body.prompts) * body.n
    return Exchange(
        service,
        body.model,
        sequences,
        body.stream,
        lambda model: _Completion(body, model),
    )
