"""No grammar crashes or holds up the server, while it compiles or while it is followed."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from octavo.engine import grammar
from octavo.engine.grammar import GrammarCompiler, GrammarTooCostly
from octavo.engine.grammar_process import Allowance
from octavo.protocol.messages import Constraint, Request, Sampling
from support import models
from support.bystanders import undisturbed
from support.servers import Server, events_of, flags_of, is_gone, wait_for

# Each rule doubles the text that is forced, which llguidance works out in advance.
DOUBLING = "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40: "a"'
ENDLESS_AT_ONCE = f"start: r0\n{DOUBLING}"
ENDLESS_LATER = f"start: /[0-9]/ /[0-9]/ r0\n{DOUBLING}"


@pytest.fixture(scope="module", params=["cpu", pytest.param("vllm", marks=pytest.mark.vllm)])
def server(request, tiny, cache_dir, tmp_path_factory):
    log = tmp_path_factory.mktemp("grammars") / "log"
    settings = models.ON_VLLM if request.param == "vllm" else {}
    server = Server(tiny(), cache_dir, log, *flags_of(settings))
    try:
        yield server.wait_ready()
    finally:
        server.close()
    assert "Traceback" not in server.log


@pytest.fixture
def compiler(tiny):
    return GrammarCompiler(tiny() / "tokenizer.json", models.VOCAB, [models.EOS])


def token(text):
    return models.byte_tokenizer().convert_tokens_to_ids(text)


def chain(length):
    rules = "".join(f'r{n}: "a" r{n + 1}|"b"\n' for n in range(length))
    return f'start: r0\n{rules}r{length}: "c"'


def own_schema(user):
    properties = {"user": {"const": user}, "day": {"type": "string", "format": "date"}}
    return {"type": "object", "properties": properties, "required": [*properties]}


def text_of(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


def forced(server, **structured_outputs):
    return server.complete(structured_outputs=structured_outputs, max_tokens=100)


def test_a_bound_out_of_reach_is_no_bound(server):
    def call(bound):
        items = {"type": "string", "maxLength": bound}
        names = {"type": "array", "items": items, "minItems": 1, "maxItems": bound}
        parameters = {"type": "object", "properties": {"names": names}, "required": ["names"]}
        function = {"name": "f", "strict": True, "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        return server.chat("a", tools=tools, tool_choice="required", max_tokens=60)

    with undisturbed(server), ThreadPoolExecutor() as pool:
        for reply in pool.map(call, [2**31 - 1, 600_000, 600_000, 2**63 - 1]):
            assert reply.status_code == 200, reply.text
            (made,) = reply.json()["choices"][0]["message"]["tool_calls"]
            assert made["function"]["arguments"].startswith('{"names": ["')
        assert text_of(forced(server, regex="a{2,99999999999}")).startswith("aa")
        quoted = 'start: "{1,99999999999}" "a"{1,99999999999}'
        assert text_of(forced(server, grammar=quoted)).startswith("{1,99999999999}a")


def test_many_users_each_have_a_schema(server):
    def ask(user):
        return json.loads(text_of(forced(server, json=own_schema(user))))["user"]

    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(ask, range(64))) == list(range(64))


def test_a_schema_that_is_costly_to_read_holds_nobody_up(server):
    copies = {"const": "a" * 4_000_000, "anyOf": [{"minLength": n} for n in range(500)]}
    long_steps = {"$id": "http://a/" + "a/" * 100_000, "allOf": [{"$id": "b"}] * 5000}
    with undisturbed(server):
        for schema in copies, long_steps:
            reply = forced(server, json=schema)
            assert reply.status_code == 400 and "too large" in reply.text


def test_long_chains_are_followed(server):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(4000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"4000": {"const": "end"}}}
    with undisturbed(server):
        assert text_of(forced(server, json=schema)) == '"end"'
        assert text_of(forced(server, grammar=chain(10_000)))[0] in "ab"


@pytest.mark.parametrize("source", [ENDLESS_AT_ONCE, ENDLESS_LATER], ids=["compiling", "masking"])
def test_a_grammar_that_takes_too_much_fails_alone(server, source):
    with undisturbed(server), ThreadPoolExecutor() as pool:
        hostile = pool.submit(server.complete, structured_outputs={"grammar": source}, n=16)
        while not hostile.done():
            assert text_of(forced(server, regex="(ab){20}")) == "ab" * 20
    error = hostile.result().json()["error"]
    assert (hostile.result().status_code, error["param"]) == (400, "structured_outputs")
    assert "too much time or memory" in error["message"]


def test_a_stream_is_refused_before_it_starts_or_ends_in_an_error(server):
    refused = server.complete(structured_outputs={"grammar": "start: <nothing>"}, stream=True)
    assert refused.status_code == 400
    assert "unknown special token" in refused.json()["error"]["message"]
    events = events_of(server.complete(structured_outputs={"grammar": ENDLESS_LATER}, stream=True))
    assert any("too much time or memory" in json.dumps(event) for event in events)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "minItems": 5, "maxItems": 1}, "property 'a' is unsatisfiable"),
        ({"type": "string", "pattern": r"\p{Nothing}"}, "Unicode property not found"),
    ],
)
def test_a_refusal_quotes_no_grammar_of_ours(server, schema, cause):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    message = server.chat("a", tools=tools, tool_choice="required").json()["error"]["message"]
    assert message.endswith(cause) and "%json" not in message
    empty = forced(server, json={"type": "string", "pattern": "^a$", "minLength": 2})
    assert empty.json()["error"]["message"].endswith("Regex is empty")


@pytest.mark.parametrize("count", [2000, 20_000])
def test_a_long_list_of_choices(server, count):
    choices = [f"n{n * 7919}" for n in range(count)]
    with undisturbed(server):
        reply = server.complete(structured_outputs={"choice": choices}, n=8, temperature=1, seed=0)
    texts = {choice["text"] for choice in reply.json()["choices"]}
    assert len(texts) > 1 and texts <= set(choices)


@pytest.mark.parametrize(
    "choice", ["", 'a.*+?()[]{}^$|\\/"#& -~', "é\n\t\x00😀", "{1,99999999999}"]
)
def test_a_choice_is_plain_text(server, choice):
    assert text_of(forced(server, choice=[choice])) == choice


@pytest.mark.vllm
def test_vllm_can_try_draft_tokens_and_take_them_back(serve):
    drafts = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
    server = serve(*flags_of(models.ON_VLLM | {"vllm_args": models.ON_VLLM["vllm_args"] | drafts}))
    assert text_of(forced(server, regex="(ab){20}c(ab){3}")) == "ab" * 20 + "cababab"
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


def test_ordinary_grammars_do_not_queue_behind_costly_ones(compiler):
    costly = [compiler.compile(Constraint("grammar", ENDLESS_AT_ONCE + " " * n)) for n in range(3)]
    compiler.compile(Constraint("regex", "a")).result()
    assert sum(future.cancel() for future in costly) >= 2


def test_the_largest_grammar_goes_when_all_together_take_too_much(compiler, monkeypatch):
    large = compiler.compile(Constraint("grammar", chain(6000))).result()
    monkeypatch.setattr(grammar, "_TOTAL_BYTES", large._process.memory_bytes)
    small = compiler.compile(Constraint("grammar", chain(3000))).result()
    for each in small, large:
        each.accept(token("a"))
    assert small.allowed_tokens().any()
    with pytest.raises(GrammarTooCostly):
        large.allowed_tokens()


def test_ordinary_grammars_take_none_of_that_memory(compiler, monkeypatch):
    monkeypatch.setattr(grammar, "_TOTAL_BYTES", 0)
    schemas = [json.dumps(own_schema(n)) for n in range(4)]
    for each in [compiler.compile(Constraint("json_schema", text)).result() for text in schemas]:
        each.accept(token("{"))
        assert each.allowed_tokens().any()


def test_steps_go_on_while_a_mask_is_late(make_engine):
    engine, tokens = make_engine(), {0: [], 1: []}

    def step_until(condition):
        while not condition():
            for delta in engine.step().deltas:
                tokens[delta.id] += delta.token_ids

    before = set(psutil.Process().children(recursive=True))
    engine.add(Request(0, [1], Sampling(6, constraint=Constraint("regex", "[xy]{6}"))))
    step_until(lambda: tokens[0])
    started = set(psutil.Process().children(recursive=True)) - before
    (process,) = [each for each in started if not each.children()]
    process.suspend()
    try:
        engine.add(Request(1, [1], Sampling(20)))
        step_until(lambda: len(tokens[1]) == 20)
        assert len(tokens[0]) == 1
    finally:
        process.resume()
    step_until(lambda: not engine.has_work())
    assert len(tokens[0]) == 6 and set(tokens[0]) <= {token("x"), token("y")}


def test_a_process_is_shared_and_ends_with_its_last_sequence(compiler):
    before = set(psutil.Process().children(recursive=True))
    grammars = [compiler.compile(Constraint("regex", "ab")).result() for _ in range(3)]
    started = set(psutil.Process().children(recursive=True)) - before
    child, parent = sorted(started, key=lambda process: len(process.children()))
    grammars.clear()
    wait_for(lambda: is_gone(child))
    parent.kill()
    wait_for(lambda: is_gone(parent))
    assert compiler.compile(Constraint("regex", "ab")).result().allowed_tokens().any()


@pytest.mark.parametrize(
    ("choices", "seconds", "expected"),
    [(10, 5, 3), (20_000, 1e-6, 1), (20_000, 5, 1)],
    ids=["ordinary", "slow", "large"],
)
def test_many_sequences_are_spread_over_processes(tiny, monkeypatch, choices, seconds, expected):
    monkeypatch.setattr(grammar, "_ORDINARY", Allowance(seconds, 64 << 20))
    compiler = GrammarCompiler(tiny() / "tokenizer.json", models.VOCAB, [models.EOS])
    before = set(psutil.Process().children(recursive=True))
    constraint = Constraint("regex", "|".join(f"x{n}y" for n in range(choices)))
    futures = [compiler.compile(constraint) for _ in range(20)]
    futures.pop(15).cancel()
    for follower in (future.result(60) for future in futures):
        follower.accept(token("x"))
        allowed = np.unpackbits(follower.allowed_tokens().view(np.uint8), bitorder="little")
        assert allowed[token("1")] and not allowed[token("x")]
    assert len(set(psutil.Process().children(recursive=True)) - before) == 1 + expected
