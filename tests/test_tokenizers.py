"""Token ids come from the model's own files, whichever transformers is installed."""

import json
from base64 import b64encode

import huggingface_hub
import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers, processors, trainers
from tokenizers.models import BPE

from octavo.text.vocabulary import Vocabulary
from support import models

TEXT = "In 2024,  it's 12345 naïve\n\n\tcafés   (e\u0301) cost $1,000.50. 日本語 "


def save(folder, tokenizer, model_type="llama", **config):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "vocab_size": 999}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if tokenizer:
        tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def digits_in_threes():
    """As Llama 3 and Granite 4 split them. GPT-2's rules would join 2024 whole."""
    tokenizer = Tokenizer(BPE())
    split = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+"), "isolated")
    tokenizer.pre_tokenizer = as_bytes = pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=as_bytes.alphabet(), special_tokens=["<s>", "</s>"]
    )
    tokenizer.train_from_iterator([*["20", "24", "202", "2024"] * 99, *TEXT.split()], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.fixture
def opened(open_model):
    def load(name):
        model = open_model(name)
        return Vocabulary(model.tokenizer_file), model.description

    return load


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class"),
    [
        pytest.param("granite", "GPT2Tokenizer", id="Granite 4"),
        pytest.param("llama", "LlamaTokenizerFast", id="R1-Distill-Llama"),
        pytest.param("qwen2", "Qwen2Tokenizer", id="a new tokenizer on Qwen2"),
        pytest.param("llama", "ClassInTheRepository", id="a class of its own"),
    ],
)
def test_the_named_class_does_not_change_the_ids(model_type, tokenizer_class, tmp_path, opened):
    published = digits_in_threes()
    assert published.encode("2024").tokens == ["202", "4"]
    vocabulary, _ = opened(save(tmp_path, published, model_type, tokenizer_class=tokenizer_class))
    ids = vocabulary.encode(TEXT, True)
    assert ids == published.encode(TEXT).ids
    assert vocabulary.decode(ids) == TEXT


@pytest.mark.parametrize(
    ("name", "eos"), [(models.SMOL, "<|im_end|>"), (models.GPT2, "<|endoftext|>")]
)
def test_real_models_get_the_ids_of_their_file(name, eos, opened):
    vocabulary, description = opened(name)
    published = Tokenizer.from_file(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
    for text in TEXT + eos, models.PROSE:
        assert vocabulary.encode(text, True) == published.encode(text).ids
    assert description.special_tokens["eos_token"] == eos


@pytest.mark.parametrize(
    ("in_file", "asked", "expected"),
    [
        ("$A", {"add_bos_token": True, "add_eos_token": False}, "<s>a"),
        ("<s> $A", {"add_bos_token": True, "add_eos_token": True}, "<s>a</s>"),
        ("<s> $A", {"add_bos_token": False}, "<s>a"),
        ("$A", {"add_bos_token": True, "bos_token": None}, "a"),
    ],
)
def test_bos_and_eos_are_added_once_when_asked_for(in_file, asked, expected, tmp_path, opened):
    published = digits_in_threes()
    published.post_processor = processors.TemplateProcessing(in_file, special_tokens=[("<s>", 0)])
    published.enable_truncation(1)
    published.enable_padding(length=9)
    named = {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "eos_token": "</s>"}
    vocabulary, _ = opened(save(tmp_path, published, **named | asked))
    assert vocabulary.decode(vocabulary.encode("a", True)) == expected
    assert vocabulary.decode(vocabulary.encode("a b", False)) == "a b"


@pytest.mark.parametrize("layout", ["tokenizer_config.json", "added_tokens.json"])
def test_tokens_that_only_the_config_has_get_its_ids(layout, tmp_path, opened):
    published = digits_in_threes()
    published.add_tokens(["<end>"])
    end = published.token_to_id("<end>")
    ids = {"<far>": end + 5, "<think>": end + 1}
    named = {"eos_token": "<end>", "additional_special_tokens": ["<far>"]}
    if layout == "added_tokens.json":
        save(tmp_path, published)
        (tmp_path / layout).write_text(json.dumps(ids))
        (tmp_path / "special_tokens_map.json").write_text(json.dumps(named))
    else:
        by_id = {n: {"content": content, "special": False} for content, n in ids.items()}
        save(tmp_path, published, added_tokens_decoder=by_id, **named)
    vocabulary, description = opened(tmp_path)
    assert vocabulary.encode("<end><think><far>", True) == [end, end + 1, end + 5]
    assert vocabulary.special_ids & {end, end + 1, end + 5} == {end, end + 5}
    assert end in description.eos_token_ids


@pytest.mark.parametrize(
    "kind",
    [
        {
            "model_type": "bpe",
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
        },
        {"model_type": "unigram"},
    ],
    ids=["as Llama 2", "unigram"],
)
def test_a_sentencepiece_model_alone_is_enough(kind, tmp_path, opened):
    save(tmp_path, None, tokenizer_class="LlamaTokenizer", add_bos_token=True)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(models.PROSE.split(". ")),
        model_prefix=tmp_path / "tokenizer",
        vocab_size=600,
        byte_fallback=True,
        minloglevel=2,
        num_threads=1,
        **kind,
    )
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    vocabulary, _ = opened(tmp_path)
    for text in TEXT, models.PROSE[:2000]:
        assert vocabulary.encode(text, True) == reference.encode(text, add_bos=True)
        assert vocabulary.decode(reference.encode(text)) == reference.decode(reference.encode(text))


def test_tekken_json_alone_is_enough(tmp_path, opened):
    tokens = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b" a", b"abc"]
    sizes = {"default_num_special_tokens": 10, "default_vocab_size": 269}  # so "abc" is unused
    tekken = {
        "config": sizes | {"pattern": r" ?\p{L}+"},
        "vocab": [{"rank": n, "token_bytes": b64encode(t).decode()} for n, t in enumerate(tokens)],
        "special_tokens": [
            {"rank": n, "token_str": text} for n, text in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    (save(tmp_path, None, "mistral") / "tekken.json").write_text(json.dumps(tekken))
    vocabulary, _ = opened(tmp_path)
    ids = vocabulary.encode("abc a</s>", True)
    assert ids == [1, 10 + ord("a"), 266, 268, 2]
    assert vocabulary.decode(ids) == "<s>abc a</s>"


def test_vocab_and_merges_alone_are_enough(tmp_path, opened):
    published = Tokenizer.from_file(huggingface_hub.hf_hub_download(models.GPT2, "tokenizer.json"))
    published.model.save(str(save(tmp_path, None, "gpt2")))
    assert opened(tmp_path)[0].encode(TEXT, True) == published.encode(TEXT).ids
