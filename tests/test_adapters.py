"""Where a LoRA adapter may lie, and what can be wrong with one."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from octavo.diagnostics.errors import OctavoError
from octavo.models.adapter_source import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from octavo.models.locate import locate
from support import models
from support.executors import error_bound, logits_of
from support.models import TOKENS, relative_error

EXACT = {"backend": "cpu", "weights": "bf16", "kv_cache_dtype": "bf16"}
MODULE = "model.layers.0.mlp.down_proj"
UP, DOWN = (
    torch.tensor(np.random.default_rng(0).normal(0, 0.2, x)).float() for x in [(128, 4), (4, 200)]
)


def write(folder, base, module=MODULE, down=DOWN, **options):
    folder.mkdir(exist_ok=True)
    name = f"base_model.model.{module}"
    save_file(
        {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": UP}, folder / ADAPTER_WEIGHTS
    )
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": str(base)}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config | options))
    return folder


def test_an_adapter_alone_or_beside_its_base_is_merged(tiny, tmp_path, backend_for, caplog):
    model = models.build("llama")
    model.get_submodule(MODULE).weight += 2 * UP @ DOWN
    expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    assert relative_error(models.expected_logits(tiny(), TOKENS), expected) > 0.3
    alone = write(tmp_path / "alone", tiny())
    shutil.copy(tiny() / "config.json", alone)  # as some trainers do
    beside = write(shutil.copytree(tiny(), tmp_path / "beside"), "./elsewhere")
    for folder in alone, beside:
        got = logits_of(backend_for(folder, **EXACT).executor, TOKENS)
        assert relative_error(got, expected) < error_bound("bf16", "bf16")
    assert f"{beside} holds a model and a LoRA adapter" in caplog.text


@pytest.mark.parametrize("missing", [ADAPTER_CONFIG, ADAPTER_WEIGHTS])
def test_half_an_adapter_beside_a_model_gets_a_warning(missing, tiny, tmp_path, caplog):
    (write(shutil.copytree(tiny(), tmp_path / "model"), tiny()) / missing).unlink()
    locate(str(tmp_path / "model"), None)
    assert f"without its adapter, which has no {missing}" in caplog.text


def test_a_change_to_the_base_is_another_version(tiny, tmp_path):
    adapter = write(tmp_path / "adapter", base := shutil.copytree(tiny(), tmp_path / "base"))
    before = locate(str(adapter), None)
    models.save("llama2", base)
    assert locate(str(adapter), None).identity() != before.identity()
    with pytest.raises(OctavoError, match="has changed since Octavo started"):
        before.check_unchanged()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"base": "./gone"}, r"\./gone is not a folder.*base_model_name_or_path in"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"peft_type": "IA3"}, "its peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, "its init_lora_weights is 'pissa'"),
        ({"alora_invocation_tokens": [1]}, "its alora_invocation_tokens"),
        ({"lora_alpha": "much"}, "adapter_config.json is damaged.*lora_alpha"),
        ({"module": "model.layers.7.mlp.down_proj"}, "its base has no model.layers.7"),
        ({"down": torch.ones(4, 100)}, r"does not fit the base's shape \(128, 200\)"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(options, cause, tiny, tmp_path, backend_for):
    with pytest.raises(OctavoError, match=cause):
        backend_for(write(tmp_path, **{"base": tiny()} | options))


def test_a_truncated_adapter_is_named(tiny, tmp_path, open_model):
    path = write(tmp_path, tiny()) / ADAPTER_WEIGHTS
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(OctavoError, match=f"{path} is damaged"):
        open_model(tmp_path)
