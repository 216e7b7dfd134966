"""The gateway's view of a model that has only a tokenizer and a chat template."""

import functools
import importlib.metadata

import llguidance
import msgspec

from octavo.gateway.api.chat import Chat, ChatRequest
from octavo.gateway.served_model import ServedModel
from octavo.models.description import Description
from octavo.protocol.constraints import grammar_source
from octavo.protocol.messages import Capacity, Ready
from octavo.text.detokenizer import Detokenizer
from octavo.text.formats import MARKER
from support import models


def served_model(folder, template, tokenizer):
    tokenizer.save(str(folder / "tokenizer.json"))
    description = Description(
        config={},
        context_tokens=1 << 20,
        vocab_size=tokenizer.get_vocab_size(),
        eos_token_ids=[models.EOS],
        sampling_defaults={},
        chat_templates={"default": template},
        special_tokens={"bos_token": "<s>", "eos_token": "</s>"},
    )
    (folder / "description.json").write_bytes(msgspec.json.encode(description))
    return ServedModel("m", Ready(str(folder), Capacity(1 << 20, 16, 1 << 16), "", "", "", 1), None)


def trl_template(name):
    """trl ships copies of many models' templates."""
    folder = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
    return (folder / f"{name}.jinja").read_text(encoding="utf-8")


def with_markers_as_tokens(folder, template, as_tokens=True):
    """On a byte tokenizer, in which each of the template's markers is a special token, or none."""
    tokenizer = models.byte_tokenizer().backend_tokenizer
    if as_tokens:
        tokenizer.add_special_tokens(sorted(set(MARKER.findall(template))))
    return served_model(folder, template, tokenizer)


def make_chat(model, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}]} | fields
    return Chat(ChatRequest.model_validate(body), model)


def prompt_of(model, **fields):
    return model.vocabulary.decode(make_chat(model, **fields).jobs[0].prompt)


def read_reply(model, job, reply, is_cut=False):
    """Reasoning, content and calls. They must be the same whole as a token at a time."""
    tokens = model.vocabulary.encode(reply, add_special_tokens=False)
    by_token, at_once = (Detokenizer(model.vocabulary, job.text, job.reply) for _ in range(2))
    pieces = []
    for token in tokens:
        by_token.add(token)
        pieces.append(by_token.parser.take())
    by_token.finish(is_cut)
    shown = [token for token in tokens if token not in job.text.hidden_ids]
    at_once.parser.feed(model.vocabulary.decode(shown))
    at_once.finish(is_cut)
    streamed, whole = _joined([*pieces, by_token.parser.take()]), _joined([at_once.parser.take()])
    assert streamed == whole
    return whole


def _joined(pieces):
    calls = []
    for part in (part for piece in pieces for part in piece.calls):
        calls += [(part.name, "")] * bool(part.id)
        assert part.index == len(calls) - 1
        calls[-1] = calls[-1][0], calls[-1][1] + part.arguments
    return "".join(p.reasoning for p in pieces), "".join(p.content for p in pieces), calls


@functools.lru_cache(2)
def _grammar_tokenizer(folder):
    return llguidance.LLTokenizer(f"{folder}/tokenizer.json", eos_token=models.EOS)


def is_allowed(model, job, reply):
    """Whether the job's grammar lets a model write this, and then end."""
    tokenizer = _grammar_tokenizer(model.ready.description_dir)
    matcher = llguidance.LLMatcher(tokenizer, grammar_source(job.sampling.constraint), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    for token in model.vocabulary.encode(reply, add_special_tokens=False):
        if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
            return False
        matcher.consume_token(token)
    return matcher.is_accepting()
