"""Detokenizing, stop strings and chat templates."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, normalizers
from tokenizers.models import BPE

from octavo.diagnostics.errors import BadRequest, OctavoError
from octavo.text.detokenizer import Detokenizer, TextOptions
from octavo.text.stops import Stops, StopScanner
from octavo.text.template import ChatTemplate
from octavo.text.vocabulary import Vocabulary
from support import models
from support.bystanders import undisturbed


@pytest.fixture(scope="module", params=["byte level", "sentencepiece"])
def vocabulary(request, backend_for, tmp_path_factory):
    if request.param == "byte level":
        return Vocabulary(backend_for(models.SMOL, load=False).model.tokenizer_file)
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "é", "▁a", "\ufffd"]
    tokenizer = Tokenizer(
        BPE({p: n for n, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    )
    tokenizer.decoder = decoders.Sequence(list(steps))
    tokenizer.save(str(file := tmp_path_factory.mktemp("pieces") / "tokenizer.json"))
    return Vocabulary(file)


def streamed(vocabulary, tokens, **options):
    detokenizer, text = Detokenizer(vocabulary, TextOptions(**options)), ""
    for token in tokens:
        if not detokenizer.stopped:
            text += detokenizer.add(token)
    return text + detokenizer.finish()


@given(st.text(st.sampled_from(" a\né日本語🙂👩‍👧مرحبا\ufffdĠ")))
def test_any_script_survives_token_boundaries(vocabulary, text):
    tokens = vocabulary.encode(text, add_special_tokens=False)
    assert streamed(vocabulary, tokens) == text
    assert b"".join(map(vocabulary.bytes_of, tokens)) == text.encode()


def test_a_cut_character_is_marked(vocabulary):
    tokens = vocabulary.encode("a🧿", add_special_tokens=False)[:-1]
    assert streamed(vocabulary, tokens) == "a\ufffd"
    assert vocabulary.name_of(tokens[1]).startswith("bytes:\\xf0")


@given(
    st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=6)
)
def test_the_first_stop_to_complete_wins_however_text_is_split(pieces, stops):
    text = "".join(pieces)
    ends = (n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops)))
    end = next(ends, None)
    longest = max(
        (stop for stop in stops if end and text[:end].endswith(stop)), key=len, default=""
    )
    scanner = StopScanner(Stops(tuple(stops)), include_stop=False)
    got = "".join(map(scanner.feed, pieces)) + scanner.flush()
    assert (got, scanner.found or "") == (text[:end].removesuffix(longest), longest)


def test_a_stop_string_may_spell_a_hidden_token(backend_for):
    vocabulary = Vocabulary(backend_for(models.SMOL, load=False).model.tokenizer_file)
    tokens = vocabulary.encode("a<|im_start|>b<|endoftext|>c<|im_start|>user", False)
    for stop, expected in {"<|im_start|>": "a", "<|im_start|>u": "abc", "|": "abcuser"}.items():
        assert (
            streamed(vocabulary, tokens, stop=[stop], hidden_ids=vocabulary.special_ids) == expected
        )


def test_long_stop_strings_hold_nobody_up(serve):
    server = serve("--max-num-seqs=72", model=models.SMOL)
    dashes = max(
        (n for n in server.http.post("/tokenize", json={"prompt": "-" * 256}).json()["tokens"]),
        key=lambda n: len(server.http.post("/detokenize", json={"tokens": [n]}).json()["prompt"]),
    )
    stops = ["-" * (1023 - n) + "x" + "-" * n for n in range(0, 1024, 16)]
    with undisturbed(server, stream_s=20):
        reply = server.complete(stop=stops, n=64, logit_bias={dashes: 100}, max_tokens=40)
    texts = {choice["text"] for choice in reply.json()["choices"]}
    assert len(texts) == 1 and set(text := texts.pop()) == {"-"} and len(text) > 1024


def test_stop_options(vocabulary):
    tokens = vocabulary.encode("1.2.3.4", add_special_tokens=False)
    assert streamed(vocabulary, tokens, stop=["."]) == "1"
    assert streamed(vocabulary, tokens, stop=["."], include_stop=True) == "1."
    assert streamed(vocabulary, tokens, stop=["."], min_tokens=3) == "1.2"


BUSY_TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if message.role == 'system' %}{% continue %}{% endif %}
  {% generation %}{{ message | tojson(indent=1) }}{{ message.content }}{% endgeneration %}

{% endfor %}
{% if tools %}{{ tools | tojson }}{% endif %}{{ strftime_now('%Y') }}{{ mood }}
{% if add_generation_prompt %}>{% endif %}"""
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "<b>é & {{ 1 + 1 }}</b>"},
    {"role": "assistant", "content": "Well, "},
]


@pytest.mark.parametrize("source", [None, BUSY_TEMPLATE], ids=["SmolLM2", "busy"])
def test_rendering_matches_transformers(source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOL)
    template = ChatTemplate(source or tokenizer.chat_template, tokenizer.special_tokens_map, "test")
    variables = {"tools": [{"z": "<é>", "a": 1}], "mood": "calm", "add_generation_prompt": True}
    expected = tokenizer.apply_chat_template(
        MESSAGES, chat_template=source, tokenize=False, **variables
    )
    assert template.render(MESSAGES, variables) == expected


def test_continuing_matches_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOL)
    expected = tokenizer.apply_chat_template(MESSAGES, tokenize=False, continue_final_message=True)
    assert (
        ChatTemplate(tokenizer.chat_template, {}, "test").render_unfinished(MESSAGES, {})
        == expected
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') if messages }}", "Roles must alternate"),
    ],
)
def test_templates_are_sandboxed_and_may_refuse(source, message):
    with pytest.raises(BadRequest, match=message):
        ChatTemplate(source, {}, "test").render(MESSAGES, {})


def test_a_broken_template_names_its_file_and_line():
    with pytest.raises(OctavoError, match=r"chat\.jinja, line 2"):
        ChatTemplate("{{ messages }}\n{% if %}", {}, "chat.jinja")
