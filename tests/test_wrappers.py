"""Language models as they are published: inside an image-text model, beside other parts."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import models
from support.executors import error_bound, logits_of
from support.models import TOKENS, relative_error

EXACT = {"weights": "bf16", "kv_cache_dtype": "bf16"}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}
WRAPPERS = {  # each one's language model, and its vision tower's config
    "gemma3": ("gemma3", VISION),
    "gemma4": ("gemma4", VISION | {"num_key_value_heads": 2, "head_dim": 16}),
    "gemma4_unified": ("gemma4_unified", {"patch_size": 2, "mm_embed_dim": 32}),
    "mistral3": ("ministral3", VISION | {"model_type": "pixtral"}),
    "qwen3_5": ("qwen3_5", QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN_VISION),
    "qwen3_vl": ("qwen3", QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "lfm2_vl": ("lfm2", VISION),
    "idefics3": ("llama", VISION),
    "smolvlm": ("llama", VISION),
}


def build_wrapped(wrapper):
    family, vision = WRAPPERS[wrapper]
    inner = models.build(family, vocab_size=models.VOCAB, pad_token_id=models.EOS)
    text, is_tied = inner.config.to_dict(), inner.config.tie_word_embeddings
    if wrapper == "qwen3_vl":
        text |= {"model_type": "qwen3_vl_text"}
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text, vision_config=dict(vision), tie_word_embeddings=is_tied
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    body = getattr(model.model, "language_model", None) or model.model.text_model
    body.load_state_dict(inner.model.state_dict())
    model.lm_head.load_state_dict(inner.lm_head.state_dict())
    return model.eval()


def assert_served_as_transformers_runs_it(model, folder, backend_for):
    assert backend_for(folder, load=False).name == "cpu"
    expected = model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()
    got = logits_of(backend_for(folder, **EXACT).executor, TOKENS)
    assert relative_error(got, expected) < error_bound("bf16", "bf16")


@pytest.mark.parametrize(
    "wrapper",
    [
        x if x in ("gemma3", "qwen3_5") else pytest.param(x, marks=pytest.mark.slow)
        for x in WRAPPERS
    ],
)
def test_text_is_served_from_inside_a_wrapper(wrapper, tmp_path, backend_for):
    models.save(model := build_wrapped(wrapper), tmp_path)
    assert_served_as_transformers_runs_it(model, tmp_path, backend_for)


@pytest.mark.parametrize(
    ("wrapper", "extra"),
    [
        ("qwen3_5", "mtp.layers.0.mlp.down_proj.weight"),
        ("gemma4", "model.language_model.layers.3.self_attn.k_proj.weight"),
    ],
    ids=["a prediction head", "keys of a layer that reuses another's"],
)
def test_published_tensors_that_transformers_drops_are_skipped(
    wrapper, extra, tmp_path, backend_for
):
    models.save(model := build_wrapped(wrapper), tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    assert extra not in tensors
    save_file(tensors | {extra: torch.ones(4, 4)}, file)
    assert_served_as_transformers_runs_it(model, tmp_path, backend_for)


def test_nemotrons_published_names(tmp_path, backend_for):
    models.save(model := models.build("nemotron3"), tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    assert "backbone.layers.1.mixer.experts.0.up_proj.weight" in tensors
    save_file({name.replace(".embedding.", ".embeddings."): x for name, x in tensors.items()}, file)
    assert_served_as_transformers_runs_it(model, tmp_path, backend_for)
