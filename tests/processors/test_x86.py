"""Each x86 instruction set's kernels, in each format: natively, or else on a software model."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from octavo.simd.target import INSTRUCTION_SETS, SUPPORTED
from support import gguf_files, models
from support.executors import CPU_FORMATS, error_bound

SCRIPT = Path(__file__).parents[1] / "support" / "other_cpu.py"
# About twice the usual KL from float32, since the text is short.
WEIGHT_KL = {"bf16": 0.0006, "int8": 0.008}
CACHE_KL = {"bf16": 0, "int8": 0.0005, "fp8_e4m3": 0.006, "fp8_e5m2": 0.05}
X86_SETS = [target for target in INSTRUCTION_SETS if target.family == "x86"]
SETS = [target for target in INSTRUCTION_SETS if target.family != "arm"]
each_set = pytest.mark.parametrize("target", SETS, ids=lambda target: target.name)


@pytest.fixture(scope="module")
def results(tiny, backend_for, cache_dir, tmp_path_factory):
    cases = [
        (str(tiny("linear")), models.TOKENS),
        (models.SMOL, models.prose_tokens(models.SMOL, 70)),
    ]
    for model, _ in cases:
        for weights in "int8", "bf16":
            backend_for(model, weights=weights).executor.shutdown()
    coded = [(str(tiny()), "int5")]
    for kind in GGMLQuantizationType.Q4_1, GGMLQuantizationType.Q8_0:
        coded.append(
            (str(gguf_files.write(tmp_path_factory.mktemp("gguf") / "a.gguf", kind)), "auto")
        )
    for model, weights in coded:
        backend_for(model, weights=weights).executor.shutdown()
    folders = {target: tmp_path_factory.mktemp("logits") for target in SETS}

    def run(target):
        emulate = target not in SUPPORTED
        job = {"name": target.name, "emulate": emulate, "models": cases, "coded": coded}
        job |= {"cache_dir": str(cache_dir), "out": str(folders[target])}
        (job_file := folders[target] / "job.json").write_text(json.dumps(job))
        environment = None if emulate else os.environ | target.numba_settings
        subprocess.run(
            [sys.executable, SCRIPT, "save_logits", job_file], env=environment, check=True
        )

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, SETS))
    return folders, [models.expected_logits(*case) for case in cases]


@each_set
def test_logits_match_transformers_in_every_format(results, target):
    folders, (tiny_logits, real_logits) = results
    for weights, cache in CPU_FORMATS:
        tiny, real = (np.load(folders[target] / f"{n}-{weights}-{cache}.npy") for n in range(2))
        assert models.relative_error(tiny, tiny_logits) < error_bound(weights, cache), (
            weights,
            cache,
        )
        assert models.kl(real, real_logits) < WEIGHT_KL[weights] + CACHE_KL[cache], (weights, cache)


@pytest.mark.parametrize("cache", ["fp8_e4m3", "int8"])
def test_integer_formats_give_the_same_bits_on_every_x86_set(results, cache):
    folders = [results[0][target] for target in X86_SETS]
    first, *others = (np.load(folder / f"1-int8-{cache}.npy") for folder in folders)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("case", range(3), ids=["int5", "Q4_1", "Q8_0"])
def test_codes_give_the_same_bits_on_every_x86_set(results, case):
    folders = [results[0][target] for target in X86_SETS]
    first, *others = (np.load(folder / f"coded-{case}.npy") for folder in folders)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [("slow", "times as long as VNNI"), ("wrong", "48 rows have other bits than with VNNI")],
)
def test_amx_is_refused_unless_it_is_right_and_faster(tmp_path, fault, problem):
    command = [sys.executable, SCRIPT, "check_amx", tmp_path, fault]
    assert problem in subprocess.check_output(command, text=True)
