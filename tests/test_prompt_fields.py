"""`suffix`, `truncate_prompt_tokens`, `prompt_logprobs` and `guided_*`."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from octavo.text.infill import Infill
from octavo.text.vocabulary import Vocabulary
from support import models
from support.servers import Server

PREFIX, SUFFIX, MIDDLE, FILE_END = "<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"
CONTEXT = 512


@pytest.fixture(scope="module")
def server(cache_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("coder")
    models.save("llama", folder / "model", [PREFIX, SUFFIX, MIDDLE, FILE_END])
    server = Server(folder / "model", cache_dir, folder / "log")
    try:
        yield server.wait_ready()
    finally:
        server.close()
    assert "Traceback" not in server.log


def outcome(response):
    """It is the same only for the same ids, since each token of the prompt moves the logprobs."""
    assert response.status_code == 200, response.text
    return response.json()["choices"], response.json()["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("fields", "same_as"),
    [
        ({"prompt": "a = ", "suffix": "\nb"}, f"{PREFIX}a = {SUFFIX}\nb{MIDDLE}"),
        ({"prompt": "", "suffix": "b"}, f"{PREFIX}{SUFFIX}b{MIDDLE}"),
        ({"prompt": "a", "suffix": ""}, "a"),
        ({"prompt": "abcdef", "truncate_prompt_tokens": 4}, "def"),  # and BOS
        ({"prompt": "abcdef", "truncate_prompt_tokens": 4, "truncation_side": "right"}, "abc"),
        ({"prompt": "abc", "truncate_prompt_tokens": 400}, "abc"),
        ({"prompt": [1, 2, 3, 4], "truncate_prompt_tokens": 2}, [3, 4]),
        ({"prompt": "ab" * 99_999, "truncate_prompt_tokens": -1}, "b" + "ab" * (CONTEXT // 2 - 5)),
        (
            {"prompt": "abcdef", "suffix": "uvwxyz", "truncate_prompt_tokens": 9},
            f"{PREFIX}def{SUFFIX}uv{MIDDLE}",
        ),
    ],
    ids=range(9),
)
def test_the_model_reads_the_right_ids(server, fields, same_as):
    usual = {"logprobs": 1, "max_tokens": 8}
    got, expected = server.complete(**usual, **fields), server.complete(**usual, prompt=same_as)
    assert outcome(got) == outcome(expected)


def test_a_middle_ends_where_a_file_does(server):
    (file_end,) = server.http.post("/tokenize", json={"prompt": FILE_END}).json()["tokens"][1:]
    for suffix, expected in ("b", ("", "stop")), ("", (FILE_END * 2, "length")):
        reply = server.complete(suffix=suffix, logit_bias={file_end: 100}, max_tokens=2)
        (choice,), _ = outcome(reply)
        assert (choice["text"], choice["finish_reason"]) == expected


def test_echo_shows_what_was_kept(server):
    for prompt in "abcdef", "def":
        reply = server.complete(
            prompt=prompt, truncate_prompt_tokens=4, echo=True, logprobs=0, max_tokens=0
        )
        assert outcome(reply)[0][0]["logprobs"]["tokens"] == ["<s>", *"def"]


def test_a_chat_keeps_its_end(server):
    usual = {"logprobs": True, "max_tokens": 4, "truncate_prompt_tokens": 30}
    one, other = (outcome(server.chat(start * 600 + "z" * 30, **usual)) for start in "ab")
    assert one == other and one[1] == 30
    fitted = server.chat("a" * 600, truncate_prompt_tokens=-1, max_tokens=12)
    assert outcome(fitted)[1] == CONTEXT - 12


def test_max_tokens_beyond_the_context_is_a_ceiling(server):
    for ask in server.complete, server.chat:
        reply = ask(max_tokens=32_000, ignore_eos=True).json()
        assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (
            CONTEXT,
            "length",
        )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"suffix": "b", "echo": True}, "echo"),
        ({"suffix": "b" * CONTEXT}, "prompt"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"prompt_logprobs": 20, "prompt": "a" * 500, "n": 100}, "prompt_logprobs"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "guided_regex"),
    ],
)
def test_refusals_name_the_field(server, fields, param):
    reply = server.complete(**fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": {"const": [1]}},
        {"guided_json": '{"const": [1]}', "guided_decoding_backend": "outlines"},
        {"guided_regex": r"\[1\]"},
        {"guided_choice": ["[1]"]},
        {"guided_grammar": 'root ::= "[1]"'},
    ],
)
def test_guided_fields(server, fields):
    assert outcome(server.complete(**fields))[0][0]["text"] == "[1]"
    assert outcome(server.chat(**fields))[0][0]["message"]["content"] == "[1]"


def test_a_model_without_the_tokens_says_so(live):
    assert "no tokens for filling in" in live.complete(suffix="b").json()["error"]["message"]


@pytest.mark.parametrize("route", ["complete", "chat"])
def test_prompt_logprobs_are_the_models(live, route):
    tokenizer, text = (
        transformers.AutoTokenizer.from_pretrained(models.SMOL),
        "Rivers run to the sea.",
    )
    if route == "complete":
        ids = tokenizer(text).input_ids
        (choice, _), _ = outcome(
            live.complete(prompt=text, prompt_logprobs=3, logprobs=1, n=2, max_tokens=1)
        )
        rows, generated = choice["prompt_logprobs"], choice["logprobs"]["top_logprobs"][0]
    else:
        turns = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        reply = live.chat(
            text, prompt_logprobs=3, logprobs=True, top_logprobs=1, max_tokens=1
        ).json()
        rows = reply["prompt_logprobs"]
        generated = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert rows[0] is None and len(generated) == 1
    expected = torch.log_softmax(torch.tensor(models.expected_logits(models.SMOL, ids)), -1)
    errors = []
    for token, row, reference in zip(ids[1:], rows[1:], expected[:-1], strict=True):
        assert row[str(token)]["decoded_token"] == tokenizer.decode([token])
        ranked = sorted(
            (entry["rank"], entry["logprob"]) for entry in row.values() if entry["rank"]
        )
        assert [rank for rank, _ in ranked] == [1, 2, 3] and ranked[0][1] >= ranked[2][1]
        errors.append(abs(row[str(token)]["logprob"] - float(reference[token])))
    assert sum(errors) / len(errors) < 0.5  # 8-bit formats; a row out of place is off by ten


@pytest.mark.parametrize(
    "expected",
    [
        "<|fim_prefix|> ▁ a <|fim_suffix|> b <|fim_middle|>",
        "<fim-prefix> ▁ a <fim-suffix> b <fim-middle>",
        "<｜fim▁begin｜> ▁ a <｜fim▁hole｜> b <｜fim▁end｜>",  # noqa: RUF001
        "▁<PRE> ▁ a ▁<SUF> b ▁<MID>",
        "<|code_prefix|> ▁ a <|code_suffix|> b <|code_middle|>",
        "<[fim-suffix]> b <[fim-prefix]> ▁ a <[fim-middle]>",
        "[SUFFIX] b [PREFIX] ▁ a",
    ],
)
def test_each_familys_layout_has_sentencepieces_space_only_before_the_prefix(expected, tmp_path):
    tokenizer = Tokenizer(BPE({piece: n for n, piece in enumerate("?▁ab")}, [], unk_token="?"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens([token for token in expected.split() if len(token) > 1])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    infill = Infill.of(vocabulary := Vocabulary(tmp_path / "tokenizer.json"))
    ids = infill.prompt(vocabulary.encode("a", False), infill.encode_suffix("b"), None)
    assert list(map(tokenizer.id_to_token, ids)) == expected.split()
