"""What Octavo assumes of vllm-gaudi, against its real code and the vLLM that it pairs with."""

import json
import os
import subprocess

from octavo.backends.hpu import warm_up
from support import models, plugin
from support.servers import VLLM_VENV

pytestmark = plugin.MARKS

FACTS = """
import json, sys
from vllm_gaudi.extension.bucketing.common import HPUBucketingManager
from vllm_gaudi.extension.config import boolean

def shapes(context):
    buckets = HPUBucketingManager()
    buckets.initialize(64, 1, block_size=128, max_num_batched_tokens=2048, max_model_len=context)
    buckets.num_hpu_blocks = 12000
    buckets.generate_prompt_buckets()
    buckets.generate_decode_buckets()
    return len(buckets.prompt_buckets) + len(buckets.decode_buckets)

contexts, words = json.loads(sys.argv[1])
print(json.dumps([list(map(shapes, contexts)), list(map(boolean, words))]))
"""


def test_the_warm_up_is_as_the_plugin_has_it(backend_for, tiny, monkeypatch):
    words = "true", "T", "1", "yes", "y", "ON", "false", "no", "2", "enabled", ""
    command = [VLLM_VENV / "bin/python", "-c", FACTS, json.dumps([list(warm_up.SHAPES), words])]
    printed = subprocess.check_output(command, env=os.environ | plugin.ENVIRONMENT, text=True)
    shapes, meanings = json.loads(printed.splitlines()[-1])
    assert shapes == list(warm_up.SHAPES.values())
    for word, is_on in zip(words, meanings, strict=True):
        monkeypatch.setenv("VLLM_SKIP_WARMUP", word)
        backend = backend_for(tiny(), load=False, gaudi_device="gaudi2")
        assert backend.environment["VLLM_SKIP_WARMUP"] == json.dumps(is_on)


def test_a_cache_that_the_card_cannot_hold_is_named(serve, tiny):
    flags = *plugin.FLAGS, "--kv-cache-size=5GiB"
    server = serve(*flags, environment=plugin.ENVIRONMENT, wait=False)
    assert server.process.wait(600) == 1
    assert "--kv-cache-size is 5.0 GiB, but a card has 4.0 GiB left" in server.log


def test_two_ranks_are_calibrated_and_unified(tiny, cache_dir, tmp_path):
    (data := tmp_path / "prompts.txt").write_text("Rivers run to the sea.\n")
    command = [VLLM_VENV / "bin/python", "-m", "octavo", "calibrate", tiny(), *plugin.FLAGS]
    command += [f"--data={data}", f"--output={tmp_path}", f"--cache-dir={cache_dir}"]
    command += ["--max-model-len=128", "--kv-cache-size=5MB", "--tensor-parallel-size=2"]
    subprocess.run([*command, "--unify-to=1"], env=os.environ | plugin.ENVIRONMENT, check=True)
    (unified,) = tmp_path.glob("*/*_0_1.json")
    nodes, attention = json.loads(unified.read_text())["Nodes"], "model.layers.1.self_attn"
    inputs = {name.removeprefix(f"{attention}.attn.impl."): nodes[name]["inputs"] for name in nodes}
    assert inputs["matmul_qk"][1] == inputs["k_cache"][0] != inputs["v_cache"][0]
    weight = models.build("llama").get_submodule(f"{attention}.o_proj").weight
    assert nodes[f"{attention}.o_proj"]["params"]["weight"] == [[weight.abs().max()]]
