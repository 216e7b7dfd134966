"""The HTTP API, against SmolLM2 on every back end."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
import torch
import transformers

from support import models
from support.servers import events_of, wait_for

WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": WEATHER}}
FORCED = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
LONG = {"max_tokens": 2000, "ignore_eos": True}


def first(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def choices_of(response):
    *chunks, done = events_of(response)
    assert done == "[DONE]"
    return [choice for chunk in chunks for choice in chunk["choices"]]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(models.SMOL)


def test_it_answers_sensibly(live):
    reply = live.chat("What is the capital of France?", max_tokens=30)
    assert "Paris" in first(reply)["message"]["content"]
    assert first(reply)["finish_reason"] == "stop"


def test_discovery_routes(live):
    (card,) = live.http.get("/v1/models").json()["data"]
    assert (card["id"], card["root"], card["max_model_len"]) == (models.SMOL, models.SMOL, 8192)
    assert live.openai.models.retrieve(models.SMOL).id == models.SMOL
    assert "/v1/chat/completions" in live.http.get("/openapi.json").json()["paths"]
    assert [live.status(path) for path in ("/docs", "/livez", "/version", "/nowhere")] == [
        200,
        200,
        200,
        404,
    ]


def test_text_ids_and_batches_agree(live, tokenizer):
    texts = ["Once upon a time", "The sea is"]
    alone = [first(live.complete(prompt=text))["text"] for text in texts]
    for prompt in texts, tokenizer(texts).input_ids:
        reply = live.complete(prompt=prompt, n=2).json()
        assert [(c["index"], c["text"]) for c in reply["choices"]] == list(
            enumerate(np.repeat(alone, 2))
        )
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (7, 64)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "日本語で書く。猫が好きです。猫が好きです。🙂🙂🙂", "max_tokens": 25},
        {"prompt": "1, 2, 3,", "stop": ["never", "6, 7"]},
        {"prompt": "1, 2, 3,", "stop": ", 5", "include_stop_str_in_output": True},
        {"prompt": "1, 2, 3,", "stop": "5, 6, X", "max_tokens": 6},
        {"temperature": 2, "seed": 3, "echo": True, "max_tokens": 40},
    ],
)
def test_streamed_and_plain_replies_are_the_same(live, fields):
    plain = first(live.complete(logprobs=1, **fields))
    chunks = choices_of(live.complete(logprobs=1, stream=True, **fields))
    assert "".join(chunk["text"] for chunk in chunks) == plain["text"]
    for key in "tokens", "text_offset":
        assert [item for chunk in chunks for item in chunk["logprobs"][key]] == plain["logprobs"][
            key
        ]


def test_stops(live, tokenizer):
    count = {"prompt": "1, 2, 3,", "max_tokens": 20}
    reply = live.complete(**count, stop=["a", "b", "c", "d", "6, 7"])
    assert (first(reply)["text"], first(reply)["finish_reason"]) == (" 4, 5, ", "stop")
    assert reply.json()["usage"]["completion_tokens"] == 11
    comma = tokenizer.convert_tokens_to_ids(",")
    assert first(live.complete(**count, stop_token_ids=[comma]))["text"] == " 4"
    assert (
        first(live.complete(**count, stop_token_ids=[comma], include_stop_str_in_output=True))[
            "text"
        ]
        == " 4,"
    )


def test_end_tokens(live):
    eager = {"logit_bias": {"2": 100}, "max_tokens": 5}
    assert live.complete(**eager).json()["usage"]["completion_tokens"] == 1
    assert live.complete(**eager, min_tokens=3).json()["usage"]["completion_tokens"] == 4
    assert first(live.complete(**eager, ignore_eos=True))["text"] == ""
    assert (
        first(live.complete(**eager, ignore_eos=True, skip_special_tokens=False))["text"]
        == "<|im_end|>" * 5
    )


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_each_penalty_breaks_a_loop(live, name):
    loop = {"prompt": "yes no " * 2, "max_tokens": 30}
    plain, penalized = (first(live.complete(**loop | extra))["text"] for extra in ({}, {name: 2}))
    assert len(set(penalized.split())) > len(set(plain.split()))


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
def test_each_filter_can_leave_only_the_best_token(live, narrow):
    assert first(live.complete(temperature=2, **narrow))["text"] == first(live.complete())["text"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"text": "What is the capital of France?"}, "stop"),
        ({"max_tokens": 1}, "length"),
        ({"max_completion_tokens": 3, "max_tokens": 50}, "length"),
        ({"stop": " "}, "stop"),
        (FORCED, "tool_calls"),
        ({"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}, "tool_calls"),
    ],
)
def test_each_choice_ends_exactly_once(live, fields, reason):
    assert first(live.chat(**fields))["finish_reason"] == reason
    chunks = choices_of(live.chat(**fields, n=2, stream=True))
    for index in range(2):
        reasons = [chunk["finish_reason"] for chunk in chunks if chunk["index"] == index]
        assert reasons == [None] * (len(reasons) - 1) + [reason]


def test_chunks_share_one_id_and_usage_comes_last(live):
    options = {
        "max_completion_tokens": 3,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    (*chunks, usage, _), (other, *_) = (events_of(live.chat(**options)) for _ in range(2))
    assert {chunk["id"] for chunk in chunks} == {usage["id"]} != {other["id"]}
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 3)
    options["stream_options"]["continuous_usage_stats"] = True
    assert all(
        chunk["usage"]["completion_tokens"] for chunk in events_of(live.chat(**options))[:-1]
    )


def test_seeds(live):
    texts = [
        first(live.chat(temperature=1, max_tokens=20, seed=seed))["message"]
        for seed in (1, 1, 2, None, None)
    ]
    assert texts[0] == texts[1]
    assert len({text["content"] for text in texts}) == 4
    choices = live.chat(temperature=1, max_tokens=20, seed=1, n=3).json()["choices"]
    assert len({choice["message"]["content"] for choice in choices}) == 3


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_even_when_it_is_cached(live, max_tokens):
    tokens = models.prose_tokens(models.SMOL, 100)
    live.complete(prompt=tokens, max_tokens=1)
    reply = first(
        live.complete(
            prompt=[tokens], echo=True, logprobs=1, max_tokens=max_tokens, logit_bias={"2": 100}
        )
    )
    scores = reply["logprobs"]
    assert len(scores["token_logprobs"]) == 100 + max_tokens  # even though the new token is EOS
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    is_e5m2 = "--kv-cache-dtype=fp8_e5m2" in live.process.args
    cache = models.TruncatedE5m2Cache() if is_e5m2 else None
    expected = torch.tensor(models.expected_logits(models.SMOL, tokens, cache)).log_softmax(-1)
    errors = np.abs(expected[range(99), tokens[1:]].numpy() - scores["token_logprobs"][1:100])
    # In nats. Float32 gives 1e-5, int8 weights with an FP8 cache 0.076, and vLLM's E5M2 cache 0.07.
    is_float32 = not is_e5m2 and {"--backend=openvino", "--backend=vllm"} & {*live.process.args}
    bound = 1e-4 if is_float32 else 0.1
    assert errors.mean() < bound
    assert errors.max() < 8 * bound
    for token, offset, logprob, top in list(
        zip(
            *map(scores.get, ["tokens", "text_offset", "token_logprobs", "top_logprobs"]),
            strict=True,
        )
    )[1:100]:
        assert reply["text"].startswith(token, offset)
        assert top[token] == logprob


def test_chat_logprobs_have_bytes(live):
    reply = first(
        live.chat(structured_outputs={"choice": ["né 🧿"]}, logprobs=True, top_logprobs=3)
    )
    *entries, end = reply["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "né 🧿"
    assert end["token"] == "<|im_end|>"
    tops = [[other["logprob"] for other in entry["top_logprobs"]] for entry in entries]
    assert all(len(top) == 3 and top == sorted(top, reverse=True) for top in tops)


def test_prefixes_are_reused_across_requests_and_choices(live):
    hits = live.metric("vllm:prefix_cache_hits_total")
    body = {"prompt": list(range(1000, 1130)), "max_tokens": 1, "cache_salt": "reuse"}
    usages = [live.complete(**body, n=3).json()["usage"], live.complete(**body).json()["usage"]]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 128]
    assert live.metric("vllm:prefix_cache_hits_total") - hits == 3 * 128


def test_concurrent_replies_do_not_mix(live):
    def ask(n):
        return first(live.complete(prompt=f"{n}, {n + 1}, {n + 2},", max_tokens=8))["text"]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(10, 70, 10))) == list(map(ask, range(10, 70, 10)))


def test_the_prompt_is_the_templates(live, tokenizer):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    parts = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    assert live.http.post("/tokenize", json={"messages": parts}).json()["tokens"] == expected
    assert live.chat(messages=parts, max_tokens=1).json()["usage"]["prompt_tokens"] == len(expected)


def test_a_final_message_can_be_continued(live):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3,"}]
    assert (
        first(live.chat(messages=messages, continue_final_message=True, max_tokens=2))["message"][
            "content"
        ]
        == " 4"
    )


def test_tokenizer_routes(live, tokenizer):
    text = "Hej 🙂<|im_end|>"
    tokens = live.http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()[
        "tokens"
    ]
    assert tokens == tokenizer(text).input_ids
    assert live.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    info = live.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", tokenizer.chat_template)


def test_a_schema_with_references_is_followed(live):
    schema = {
        "type": "object",
        "properties": {"item": {"$ref": "#/$defs/Item"}},
        "required": ["item"],
        "additionalProperties": False,
        "$defs": {"Item": WEATHER | {"additionalProperties": False}},
    }
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}
    for choice in live.chat(response_format=form, temperature=2, n=4, seed=0).json()["choices"]:
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)


@pytest.mark.parametrize(
    ("fields", "schema"),
    [
        ({"response_format": {"type": "json_object"}}, {"type": "object"}),
        ({"structured_outputs": {"json": '{"type": "boolean"}'}}, {"type": "boolean"}),
        ({"structured_outputs": {"regex": "[1-9][0-9]"}}, {"minimum": 10, "maximum": 99}),
        ({"structured_outputs": {"choice": ["1", '"a"']}}, {"enum": [1, "a"]}),
        ({"structured_outputs": {"grammar": 'root ::= "[" ("1" | "2") "]"'}}, {"enum": [[1], [2]]}),
    ],
)
def test_each_kind_of_constraint(live, fields, schema):
    reply = first(live.chat('Reply with {"name": "Ada"}', max_tokens=80, **fields))
    assert reply["finish_reason"] == "stop"
    jsonschema.validate(json.loads(reply["message"]["content"]), schema)


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_conversation_is_refused_with_its_length(live, stream):
    reply = live.chat("river " * 9000, stream=stream)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["param"]) == (
        400,
        "context_length_exceeded",
        "messages",
    )
    assert (
        "maximum context length is 8192 tokens, but the prompt has 9031 tokens." in error["message"]
    )


def test_a_prompt_that_cannot_fit_is_refused(live):
    error = live.complete(prompt=[5] * 8192, max_tokens=100).json()["error"]
    assert "the prompt has 8192 tokens" in error["message"]
    assert "context_length_exceeded" in error["message"]  # where LangChain looks


def test_null_means_absent(live):
    nulls = dict.fromkeys(
        ["stop", "logprobs", "seed", "n", "max_tokens", "stream", "suffix", "unheard_of"]
    )
    assert first(live.complete(**nulls)) == first(live.complete())


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_request(live, stream):
    aborted = live.metric("vllm:request_success_total", finished_reason="abort")
    with live.connect(**LONG, stream=stream):
        live.wait_running(1)
    wait_for(lambda: live.metric("vllm:kv_cache_usage_perc") == 0, 5)
    assert live.metric("vllm:num_requests_running") == 0
    assert live.metric("vllm:request_success_total", finished_reason="abort") == aborted + 1


def test_probes_answer_during_a_long_prefill(live):
    with live.connect(prompt=list(range(7000)), max_tokens=1):
        live.wait_running(1)
        for path in ["/health", "/metrics", "/livez"] * 3:
            assert live.http.get(path, timeout=1).status_code == 200
            time.sleep(0.1)
        assert live.metric("vllm:num_requests_running") == 1
    live.wait_running(0)


def test_metrics_count_a_request(live):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    names += ["e2e_request_latency_seconds_count", "prefix_cache_queries_total"]
    before = [live.metric(f"vllm:{name}", model_name=models.SMOL, engine="0") for name in names]
    live.complete(max_tokens=7)
    assert [live.metric(f"vllm:{n}") - was for n, was in zip(names, before, strict=True)] == [
        4,
        7,
        1,
        1,
        4,
    ]
    assert live.metric("vllm:cache_config_info") == 1


def test_only_vllm_holds_torch(live):
    is_vllm = "--backend=vllm" in live.process.args
    for process in live.worker.parent(), *([] if is_vllm else [live.worker]):
        assert not [area.path for area in process.memory_maps() if "/torch/" in area.path]
    assert not [area for area in live.worker.parent().memory_maps() if "llvmlite" in area.path]


def test_an_idle_server_sleeps(live):
    live.complete()
    time.sleep(0.3)
    before = sum(live.worker.cpu_times()[:2])
    time.sleep(1)
    assert sum(live.worker.cpu_times()[:2]) - before <= 0.02
