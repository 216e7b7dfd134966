"""GGUF files: their block types, finding them, and what is wrong with them."""

import io
import os
import re
import subprocess
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.diagnostics.errors import OctavoError
from octavo.models.formats.gguf.blocks import NARROW, unpack
from octavo.models.formats.gguf.header import read_header
from octavo.models.formats.gguf.metadata import write_usual_files
from octavo.models.gguf_source import choose
from octavo.models.locate import locate
from support import hub, models, servers
from support.executors import error_bound, logits_of
from support.gguf_files import KEYS, decoded_model, write
from support.models import TOKENS, relative_error

EXACT = {"weights": "bf16", "kv_cache_dtype": "bf16"}
NORM = np.ones(128, np.float32), Type.F32


def expected_logits(kind):
    return decoded_model(kind)[0](torch.tensor([TOKENS])).logits[0].numpy()


@pytest.mark.parametrize("kind", NARROW, ids=lambda kind: kind.name)
def test_codes_stand_for_the_values_that_the_gguf_package_decodes(kind):
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (600, size), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, kind)
    is_finite = (np.abs(expected) < 1e30).all(axis=1)
    blocks, expected = blocks[is_finite][:400], expected[is_finite][:400]
    matrix = unpack(blocks.tobytes(), kind, (100, 4 * values))
    assert matrix.bits == int(re.search(r"\d", kind.name)[0])
    errors = np.abs(matrix.decode().reshape(expected.shape) - expected)
    assert (errors <= 1e-6 * np.abs(expected).max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16, Type.Q4_1], ids=lambda kind: kind.name)
def test_a_file_scores_as_its_decoded_weights(kind, tmp_path, backend_for):
    got = logits_of(backend_for(write(tmp_path / "a.gguf", kind), **EXACT).executor, TOKENS)
    assert relative_error(got, expected_logits(kind)) < error_bound("bf16", "bf16")


def test_another_type_is_widened_and_the_log_says_so(tmp_path, backend_for, caplog):
    name = "blk.0.ffn_down.weight"
    stored = gguf.quantize(decoded_model(Type.F16)[1][name][0].astype(np.float32), Type.TQ2_0)
    files = [
        write(tmp_path / "a.gguf", tensors={name: (stored, Type.TQ2_0)}),
        write(tmp_path / "b.gguf", tensors={name: (gguf.dequantize(stored, Type.TQ2_0), Type.F32)}),
    ]
    got, expected = (logits_of(backend_for(file, **EXACT).executor, TOKENS) for file in files)
    assert np.array_equal(got, expected)
    assert f"The TQ2_0 weights of {files[0]} are widened to int8" in caplog.text


def test_parts_in_a_folder_beside_a_projector_and_a_config(tmp_path, backend_for):
    """With a last block for multi-token prediction, which is left out."""
    keys = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    extra = {"keys": keys, "tensors": {"blk.2.nextn.enorm.weight": NORM}}
    write(tmp_path / "Q4_0/a-Q4_0.gguf", split_max_tensors=8, small_first_shard=True, **extra)
    write(tmp_path / "mmproj-F16.gguf", architecture="clip")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    parts = sorted(tmp_path.glob("Q4_0/*"))
    assert len(parts) == 4
    for name in f"{tmp_path}:q4_0", parts[0], parts[2]:
        source = locate(str(name), None)
        assert [source.folder / part for part in source.parts] == parts
    got = logits_of(backend_for(tmp_path, **EXACT).executor, TOKENS)
    assert relative_error(got, expected_logits(Type.Q4_0)) < error_bound("bf16", "bf16")
    parts[2].unlink()
    with pytest.raises(OctavoError, match=f"Cannot read {parts[2]}"):
        backend_for(tmp_path)
    with pytest.raises(OctavoError, match="is part of a model with 21 tensors"):
        backend_for(parts[0].rename(tmp_path / "renamed.gguf"))


def test_safetensors_win_over_a_gguf_file_beside_them(tmp_path):
    write(models.save("llama", tmp_path) / "a.gguf")
    assert locate(str(tmp_path), None).fetch_weights() == [tmp_path / "model.safetensors"]


def test_a_file_needs_no_suffix(tmp_path, open_model):
    """As Ollama stores them."""
    assert open_model(write(tmp_path / "sha256-ab12")).description.vocab_size == models.VOCAB


REPOSITORY = [
    *("README.md", "mmproj-F16.gguf", "imatrix.gguf", "m-F16.gguf", "m-BF16.gguf", "m.Q6_K.gguf"),
    *("m-Q6_K_L.gguf", "m-Q4_K_M.gguf", "m-IQ4_XS.gguf", "m-UD-Q4_K_XL.gguf", "m-q4_0.gguf"),
    *("Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "parts"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("F16", ["m-F16.gguf"]),
        ("Q6_K", ["m.Q6_K.gguf"]),
        ("Q4_0", ["m-q4_0.gguf"]),
        ("q4_k_xl", ["m-UD-Q4_K_XL.gguf"]),
        ("m-BF16.gguf", ["m-BF16.gguf"]),
        ("Q8_0", sorted(REPOSITORY[-2:])),
    ],
)
def test_a_tag_picks_its_files(tag, parts):
    assert list(choose("a/b", REPOSITORY, tag)) == parts


def test_a_tag_that_picks_none_or_several_gets_the_choices():
    with pytest.raises(OctavoError, match=r"no GGUF file for Q4_K\. It has a/b:.*m-IQ4_XS\.gguf"):
        choose("a/b", REPOSITORY, "Q4_K")
    with pytest.raises(OctavoError, match=r"Name one: a/b:m-BF16\.gguf, m-F16\.gguf\."):
        choose("a/b", REPOSITORY[:5], None)


@pytest.mark.slow
def test_only_the_named_file_is_downloaded_and_only_once(tmp_path, cache_dir):
    for kind in Type.Q4_0, Type.Q8_0:
        write(tmp_path / f"repository/tiny-{kind.name}.gguf", kind)
    with hub.serving(tmp_path / "repository") as (address, requests):
        on_loopback = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "hub")}

        def run(command, name):
            requests.clear()
            line = [servers.PYTHON, "-m", "octavo", command, name, f"--cache-dir={cache_dir}"]
            done = subprocess.run(line, env=os.environ | on_loopback, capture_output=True)
            assert done.returncode == 0, done.stderr.decode()
            return [path.rpartition("/")[2] for path, is_whole in requests if is_whole]

        name = f"someone/{tmp_path.parent.name}:Q8_0"  # new to a cache that is kept
        assert run("check", name) == []
        assert run("prepare", name) == ["tiny-Q8_0.gguf"]
        run("check", f"hf.co/{name}")
        assert requests == []


def test_the_template_sampling_defaults_and_ends_are_the_files(tmp_path, open_model):
    keys = {
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.ggml.tokens": [*KEYS["tokenizer.ggml.tokens"], "<end_of_turn>", "[PAD259]"],
        "tokenizer.ggml.token_type": [*KEYS["tokenizer.ggml.token_type"], 3, 5],
        "general.sampling.temp": 0.7,
        "general.sampling.top_p": 95.0,
    }
    description = open_model(write(tmp_path / "a.gguf", keys=keys)).description
    assert description.chat_templates == {"default": models.TEMPLATE, "tool_use": "tools"}
    assert description.sampling_defaults == {"temperature": 0.7}
    assert description.eos_token_ids == [models.EOS, 258]
    assert description.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architecture": "clip"}, "is the projector"),
        ({"keys": {"general.type": "adapter"}}, "is a LoRA adapter"),
        ({"keys": {"general.type": "imatrix"}}, "is an importance matrix"),
        ({"architecture": "falcon"}, "has the architecture 'falcon'"),
        ({"keys": {"llama.pooling_type": 3}}, "an embedding or rerank model"),
        ({"keys": {"tokenizer.ggml.pre": "new"}}, "the pre-tokenizer 'new'"),
        ({"keys": {"tokenizer.ggml.merges": ["a b"]}}, "no tokens to merge 'a b'"),
        ({"keys": {"llama.context_length": None}}, "it has no llama.context_length"),
        ({"keys": {"llama.block_count": 2**31 - 1}}, "llama.block_count is 2147483647"),
        ({"keys": {"llama.feed_forward_length": 2**30}}, "llama.feed_forward_length is"),
        ({"keys": {"llama.attention.head_count": 200}}, "heads do not fit"),
        ({"keys": {"llama.embedding_length": "wide"}}, "llama.embedding_length is 'wide'"),
        ({"keys": {"llama.feed_forward_length": 64}}, r"in shape \(256, 128\); its config"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "has no tensor model.layers.1.mlp.up_proj"),
        ({"tensors": {"blk.0.ffn_up.scale": NORM}}, "the tensor 'ffn_up.scale'"),
        ({"tensors": {"output_norm.weight": (np.ones(128, np.int8), Type.I8)}}, "has I8 tensors"),
    ],
)
def test_a_file_that_cannot_be_served_is_named(options, cause, tmp_path, backend_for):
    with pytest.raises(OctavoError, match=rf"{tmp_path}/a\.gguf .*{cause}"):
        backend_for(write(tmp_path / "a.gguf", **options))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda whole: whole[:-100], "bytes, and its header lists"),
        (lambda whole: whole[:2000], "its header runs past byte 2,000"),
        (lambda whole: b"", "does not start with GGUF"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda whole: whole[:4] + b"\0\0\0\3" + whole[8:], "little-endian"),
    ],
)
def test_a_damaged_file_is_named(change, cause, tmp_path, open_model):
    path = write(tmp_path / "a.gguf")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(OctavoError, match=f"{path} is damaged or incomplete: .*{cause}"):
        open_model(path)


def test_other_back_ends_refuse_it(tmp_path, backend_for):
    with pytest.raises(OctavoError, match="is a GGUF file, which only the cpu back end reads"):
        backend_for(write(tmp_path / "a.gguf"), backend="openvino")


def test_any_damage_to_a_header_is_reported_in_little_memory(tmp_path):
    whole = write(path := tmp_path / "a.gguf").read_bytes()
    source, end = locate(str(path), None), read_header(io.BytesIO(whole)).nbytes
    tokens = range(whole.index(b"ggml.tokens") + 60, whole.index(b"ggml.token_type") - 60)
    places = st.sampled_from([n for n in range(end) if n not in tokens])
    patches = st.binary(min_size=1, max_size=2) | st.sampled_from([b"\xff" * 8, b"\0\0\0\x40"])
    refused = []

    @settings(max_examples=250)
    @given(places, patches)
    def damage(place, patch):
        path.write_bytes(whole[:place] + patch + whole[place + len(patch) :])
        try:
            write_usual_files(source, tmp_path, warn=print)
        except OctavoError as error:
            assert str(path) in str(error)
            refused.append(place)

    tracemalloc.start()
    try:
        damage()
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert len(refused) > 100
