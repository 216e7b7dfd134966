"""The fields that every generating route takes, and the jobs that they make."""

import json
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field, model_validator

from octavo.diagnostics.errors import BadRequest
from octavo.gateway import limits
from octavo.gateway.api.routing import RequestModel
from octavo.gateway.generation import Job
from octavo.gateway.served_model import ServedModel
from octavo.protocol.constraints import choice_regex
from octavo.protocol.messages import Constraint, Sampling
from octavo.protocol.schemas import Schema, enforceable
from octavo.text.detokenizer import TextOptions

Count = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
_Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
_Stops = Annotated[list[_Stop], Field(max_length=limits.STOP_STRINGS, fail_fast=True)]
_SchemaOrText = Schema | Annotated[str, Field(max_length=limits.GRAMMAR_CHARACTERS)]
_Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]

_SCHEMA = msgspec.json.Decoder[Schema | bool](Schema | bool)
_ANY_OBJECT = Constraint("json_schema", '{"type": "object"}')
_GUIDED = "guided_json", "guided_regex", "guided_choice", "guided_grammar"
_MODEL_DEFAULTS = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"


def _json_constraint(
    schema: Schema | bool, strict: bool, max_tokens: int, param: str
) -> Constraint:
    enforced = enforceable(schema, strict=strict, max_tokens=max_tokens, param=param)
    return Constraint("json_schema", json.dumps(enforced, ensure_ascii=False))


class NamedSchema(RequestModel):
    name: str = ""
    description: str = ""
    schema_: Schema = Field({"type": "object"}, alias="schema")
    strict: bool = False
    """Refuse a keyword that cannot be enforced, rather than skip it."""


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> "ResponseFormat":
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("json_schema goes with the type json_schema")
        return self


class StructuredOutputs(RequestModel):
    json_: _SchemaOrText | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    """In Lark or GBNF."""

    @model_validator(mode="after")
    def _check(self) -> "StructuredOutputs":
        if len(self.model_fields_set) != 1:
            raise ValueError("Give one of json, json_object, regex, choice and grammar")
        return self

    def constraint(self, max_tokens: int, param: str) -> Constraint:
        if self.json_object:
            return _ANY_OBJECT
        if self.choice:
            return Constraint("regex", choice_regex(self.choice))
        if self.regex is not None:
            return Constraint("regex", self.regex)
        if self.grammar is not None:
            return Constraint("grammar", self.grammar)
        try:
            schema = _SCHEMA.decode(self.json_) if isinstance(self.json_, str) else self.json_ or {}
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadRequest(f"{param} is not a schema: {error}.", param=param) from None
        return _json_constraint(schema, False, max_tokens, param)


class StreamOptions(RequestModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class CommonFields(RequestModel):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    # These never change the output.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    service_tier: str | None = None


class SamplingFields(CommonFields):
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[_TokenKey, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: _Stop | _Stops = []
    stop_token_ids: list[Count] = Field([], max_length=limits.STOP_TOKENS, fail_fast=True)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    # vLLM's older names for the fields of structured_outputs.
    guided_json: _SchemaOrText | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None
    # vllm-router adds these to every request.
    no_stop_trim: Literal[False] = False
    return_hidden_states: Literal[False] = False

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def _format_field(self) -> str:
        """The one that holds the reply to a format, if any does."""
        given = ["response_format"] * (self.response_format.type != "text")
        given += [
            name for name in ("structured_outputs", *_GUIDED) if getattr(self, name) is not None
        ]
        if len(given) > 1:
            raise BadRequest(f"Give {given[0]} or {given[1]}, not both.", param=given[0])
        return given[0] if given else ""

    def constraint(self, max_tokens: int) -> Constraint | None:
        if (param := self._format_field) in _GUIDED:
            fields = {param.removeprefix("guided_"): getattr(self, param)}
            return StructuredOutputs.model_validate(fields).constraint(max_tokens, param)
        if self.structured_outputs:
            return self.structured_outputs.constraint(max_tokens, param)
        if named := self.response_format.json_schema:
            return _json_constraint(named.schema_, named.strict, max_tokens, param)
        return _ANY_OBJECT if param else None

    def checked(
        self, constraint: Constraint | None, param: str = "", is_free_text: bool = False
    ) -> Constraint | None:
        if not constraint:
            return None
        param = param or self._format_field
        for name in (
            "ignore_eos",
            "min_tokens",
            *(() if is_free_text else ("stop", "stop_token_ids")),
        ):
            if getattr(self, name):
                raise BadRequest(
                    f"{name} cannot go with {param}, which decides the end.", param=name
                )
        if len(constraint.source) + len(constraint.frame) > limits.GRAMMAR_CHARACTERS:
            raise BadRequest(
                f"{param} is over {limits.GRAMMAR_CHARACTERS} characters.", param=param
            )
        return msgspec.structs.replace(constraint, param=param)

    def jobs(
        self,
        model: ServedModel,
        prompt: list[int],
        max_tokens: int,
        *,
        logprobs: int | None,
        constraint: Constraint | None,
        with_prompt_logprobs: bool = False,
        shown_ids: frozenset[int] = frozenset(),
        more_ends: frozenset[int] = frozenset(),
    ) -> list[Job]:
        """One for each choice. `shown_ids` are special tokens that a parser needs to see."""
        if self.min_tokens > max_tokens:
            raise BadRequest(f"min_tokens is over the {max_tokens} allowed.", param="min_tokens")
        biases = {int(token): bias for token, bias in self.logit_bias.items()}
        model.check_ids(list(biases), "logit_bias")
        model.check_ids(self.stop_token_ids, "stop_token_ids")
        given = {
            name: value for name in _MODEL_DEFAULTS if (value := getattr(self, name)) is not None
        }
        filters = model.description.sampling_defaults | given
        filters["top_k"] = max(0, filters.get("top_k", 0))
        ends = [] if self.ignore_eos else [*model.description.eos_token_ids, *more_ends]
        hidden = (
            model.vocabulary.special_ids - shown_ids if self.skip_special_tokens else frozenset()
        )
        stops = [
            stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop
        ]
        text = TextOptions(stops, self.include_stop_str_in_output, self.min_tokens, hidden)

        def sampling(choice: int) -> Sampling:
            return Sampling(
                max_tokens=max_tokens,
                min_tokens=self.min_tokens,
                seed=None if self.seed is None else (self.seed + choice) % 2**63,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                logit_bias=biases,
                stop_token_ids=frozenset([*ends, *self.stop_token_ids]),
                logprobs=logprobs,
                with_prompt_logprobs=with_prompt_logprobs,
                constraint=constraint,
                **filters,
            )

        return [Job(prompt, sampling(n), text, self.cache_salt, n == 0) for n in range(self.n)]
