"""Every sampling field does what it says on Gaudi, alone and in company.

The checks run on a card (`pytest -m gaudi`), and on the real plugin with a CPU in the card's place.
The `cpu` back end runs them too, which shows that they are right. None compares two replies, since
bfloat16 results depend on the batch.
"""

import collections
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from octavo.protocol.messages import Sampling
from support import models, plugin, servers

TOKEN_BYTES = 30 * 2 * 3 * 64 * 2  # layers, keys and values, heads, their width, bfloat16
CACHE_TOKENS = 1024
FLAGS = "--max-model-len=512", "--max-num-seqs=8", "--max-num-batched-tokens=128"
FLAGS += (f"--kv-cache-size={CACHE_TOKENS * TOKEN_BYTES}",)
END, PARIS = 2, 7042
LOOP = "yes no yes no "

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("card", marks=plugin.ON_A_CARD),
        pytest.param("plugin", marks=plugin.MARKS),
        pytest.param("cpu", marks=pytest.mark.vllm),
    ],
)
def server(request, cache_dir, tmp_path_factory):
    flags, options = {
        "card": (["--backend=hpu"], {}),
        "plugin": (plugin.FLAGS, {"environment": plugin.ENVIRONMENT}),
        "cpu": (["--weights=bf16", "--kv-cache-dtype=bf16"], {}),
    }[request.param]
    log = tmp_path_factory.mktemp("server") / "log"
    server = servers.Server(models.SMOL, cache_dir, log, *FLAGS, *flags, **options)
    server.http.timeout = 1800
    try:
        servers.wait_for(lambda: server.status() == 200, 3000)
        yield server
    finally:
        server.close()


def reply(server, **fields):
    response = server.complete(**{"max_tokens": 16, "ignore_eos": True, "logprobs": 20} | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def is_greedy(choice, presence_penalty=0, frequency_penalty=0):
    """Whether each token is the best of its alternatives, once they are penalized."""
    scores, counts = choice["logprobs"], collections.Counter()
    for token, top in zip(scores["tokens"], scores["top_logprobs"], strict=True):
        penalized = {
            other: logprob
            - presence_penalty * bool(counts[other])
            - frequency_penalty * counts[other]
            for other, logprob in top.items()
        }
        if penalized[token] < max(penalized.values()) - 1e-3:
            return False
        counts[token] += 1
    return True


def check_temperature(server):
    assert is_greedy(reply(server))
    assert not is_greedy(reply(server, temperature=2))


def check_filter(**field):
    def check(server):
        assert is_greedy(reply(server, temperature=2, **field))

    return check


def check_penalty(**field):
    def check(server):
        choice = reply(server, prompt=LOOP, max_tokens=24, **field)
        assert is_greedy(choice, **field)
        assert not is_greedy(choice)

    return check


def check_repetition_penalty(server):
    tokens = reply(server, max_tokens=40, repetition_penalty=100)["logprobs"]["tokens"]
    assert len({" upon", " a", " time", *tokens}) == 43


def check_logit_bias(server):
    capital = {"prompt": "The capital of France is", "max_tokens": 1}
    assert reply(server, **capital)["text"] == " Paris"
    assert reply(server, **capital, logit_bias={PARIS: -100})["text"] != " Paris"
    forced = reply(server, max_tokens=3, logit_bias={PARIS: 100})
    assert forced["text"] == " Paris" * 3
    assert forced["logprobs"]["token_logprobs"][0] < -3  # as the model has it


def check_min_tokens(server):
    # The prompt takes two steps, and the first one's token must not count.
    eager = {"prompt": "a " * 140, "logit_bias": {END: 100}}
    for least in 0, 3:
        usage = server.complete(**eager, min_tokens=least).json()["usage"]
        assert usage["completion_tokens"] == least + 1


def check_stop_token_ids(server):
    choice = reply(server, prompt="The capital of France is", stop_token_ids=[PARIS])
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")


def check_length(server):
    choice = reply(server, max_tokens=3, logprobs=2)
    assert list(map(len, choice["logprobs"]["top_logprobs"])) == [2, 2, 2]
    assert choice["finish_reason"] == "length"


def check_seed(server):
    first, again, other = (
        reply(server, temperature=2, seed=seed, max_tokens=2)["text"] for seed in (1, 1, 2)
    )
    assert first == again != other


def check_prompt_logprobs(server):
    tokens = models.prose_tokens(models.SMOL, 150)
    scores = reply(server, prompt=tokens, echo=True, max_tokens=0, logprobs=0)["logprobs"]
    assert_model_agrees(tokens, scores["token_logprobs"][1:])


def check_constraint(server):
    digits = {"structured_outputs": {"regex": "[0-9]{40}"}, "ignore_eos": False, "max_tokens": 50}
    assert re.fullmatch("[0-9]{40}", reply(server, temperature=2, **digits)["text"])


def assert_model_agrees(tokens, last_logprobs):
    logits = torch.tensor(models.expected_logits(models.SMOL, tokens[:-1]))
    expected = logits.log_softmax(-1)[range(len(logits)), tokens[1:]][-len(last_logprobs) :]
    assert expected.tolist() == pytest.approx(last_logprobs, abs=1)


CHECKS = {
    "max_tokens": check_length,
    "min_tokens": check_min_tokens,
    "temperature": check_temperature,
    "top_p": check_filter(top_p=0.0001),
    "top_k": check_filter(top_k=1),
    "min_p": check_filter(min_p=1),
    "seed": check_seed,
    "presence_penalty": check_penalty(presence_penalty=2),
    "frequency_penalty": check_penalty(frequency_penalty=2),
    "repetition_penalty": check_repetition_penalty,
    "logit_bias": check_logit_bias,
    "stop_token_ids": check_stop_token_ids,
    "logprobs": check_length,
    "with_prompt_logprobs": check_prompt_logprobs,
    "constraint": check_constraint,
}


def test_each_sampling_field_has_a_check():
    assert CHECKS.keys() == set(Sampling.__struct_fields__)


@pytest.mark.parametrize("field", CHECKS)
def test_a_field_works_alone(server, field):
    CHECKS[field](server)


def test_the_fields_work_in_one_batch(server):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda field: CHECKS[field](server), CHECKS.keys() - {"seed"}))


def test_a_grammar_in_the_batch_leaves_other_requests_their_settings(server):
    with ThreadPoolExecutor() as pool:
        greedy = pool.submit(reply, server, max_tokens=40)
        constrained = pool.submit(check_constraint, server)
        while not greedy.done():
            reply(server, temperature=2, max_tokens=1)
        constrained.result()
    assert is_greedy(greedy.result())


def test_a_reordered_batch_leaves_each_request_its_settings(server):
    """The first prompt fills three steps, while the rest queue. Then the last takes the second's
    row, and has to change places with the third once that decodes."""
    with ThreadPoolExecutor() as pool:
        replies = []
        for length, max_tokens, temperature in (384, 1, 0), (100, 1, 0), (100, 8, 0), (300, 8, 2):
            fields = {"max_tokens": max_tokens, "temperature": temperature}
            replies.append(
                pool.submit(reply, server, prompt=[100 + len(replies)] * length, **fields)
            )
            time.sleep(0.05)
    assert is_greedy(replies[2].result())


def test_the_cache_has_the_size_that_was_asked_for(server):
    metrics = server.http.get("/metrics").text
    size, count = re.search(r'block_size="(\d+)".*num_gpu_blocks="(\d+)"', metrics).groups()
    assert int(size) * int(count) == CACHE_TOKENS


def test_a_small_cache_preempts_and_replies_stay_right(server):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOL)
    ids = {tokenizer.decode([token]): token for token in range(len(tokenizer))}
    prose = models.prose_tokens(models.SMOL, 1000)
    prompts = [prose[:128] + prose[start : start + 120] for start in range(128, 1000 - 120, 120)]
    before = server.metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor(8) as pool:
        choices = list(
            pool.map(
                lambda one: reply(server, prompt=one, max_tokens=30, presence_penalty=1), prompts
            )
        )
    assert server.metric("vllm:num_preemptions_total") > before
    for prompt, choice in zip(prompts, choices, strict=True):
        scores = choice["logprobs"]
        assert is_greedy(choice, presence_penalty=1)
        assert_model_agrees(prompt + [ids[t] for t in scores["tokens"]], scores["token_logprobs"])
