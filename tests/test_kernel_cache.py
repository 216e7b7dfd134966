"""Compiled kernels: checked before use, cached one by one, and rebuilt when damaged."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import octavo
from octavo.backends.cpu.kernel_checks import check_dense
from octavo.backends.cpu.ops.route import route
from octavo.diagnostics.errors import OctavoError
from octavo.engine.sampling_check import check_sampling
from octavo.simd import kernel_cache
from octavo.simd.kernel_cache import expected_instruction_set, load_kernels
from octavo.simd.target import SUPPORTED
from support import models
from support.executors import error_bound, logits_of
from support.servers import FAULTS


@pytest.fixture
def own_cache(cache_dir, tiny, backend_for, tmp_path):
    """A copy of the kernel cache, and of the tiny model's entries."""
    backend_for(tiny())
    load_kernels(cache_dir, [check_sampling])
    drafts = shutil.ignore_patterns("tmp*")  # another run may be writing to the cache
    shutil.copytree(cache_dir / "kernels", tmp_path / "cache/kernels", ignore=drafts)
    for entry in cache_dir.glob(f"models/{tiny().name}-*/"):
        if entry.suffix != ".partial":
            shutil.copytree(entry, tmp_path / "cache/models" / entry.name, symlinks=True)
    return tmp_path / "cache"


def miscompile_attention(monkeypatch, cache, fault):
    for file in [*cache.glob("kernels/*/*.attend-*"), *cache.glob("kernels/*/check_dense-*")]:
        file.unlink()
    monkeypatch.setenv("PYTHONPATH", str(FAULTS))
    monkeypatch.setenv("FAULTS", json.dumps({"miscompile": fault}))


@pytest.mark.slow
@pytest.mark.skipif(len(SUPPORTED) == 1, reason="this CPU has no set to fall back from")
def test_a_miscompiled_kernel_gives_way_to_a_simpler_instruction_set(
    own_cache, tiny, backend_for, monkeypatch, caplog
):
    miscompile_attention(monkeypatch, own_cache, "wrong")
    tokens = (models.TOKENS * 5)[:700]
    for _ in range(2):  # the second start has nothing to compile, and still says so
        caplog.clear()
        got = logits_of(backend_for(tiny(), cache_dir=own_cache).executor, tokens)
        assert (
            f"The {SUPPORTED[0].name} kernels failed their check on this CPU (attention"
            in caplog.text
        )
        error = models.relative_error(got, models.expected_logits(tiny(), tokens))
        assert error < error_bound("int8", "fp8_e4m3")
        monkeypatch.setattr(kernel_cache, "_run", None)
    reasons = backend_for(tiny(), cache_dir=own_cache, load=False).plan.reasons
    assert f"with {SUPPORTED[1].name} kernels" in reasons["Back end"]


@pytest.mark.slow
def test_kernels_that_crash_in_every_set_are_refused(own_cache, monkeypatch, caplog):
    miscompile_attention(monkeypatch, own_cache, "crash")
    monkeypatch.setattr(kernel_cache, "SUPPORTED", SUPPORTED[:1])
    with pytest.raises(OctavoError, match="No kernels compute correctly"):
        load_kernels(own_cache, [check_dense])
    assert "they crash with SIGSEGV" in caplog.text


def test_a_kernel_that_no_check_has_run_cannot_be_used(cache_dir):
    with pytest.raises(LookupError, match="No check has run"):
        load_kernels(cache_dir, [check_dense]).address(route)


def test_a_flipped_bit_or_a_cut_file_is_compiled_again(own_cache):
    before = load_kernels(own_cache, [check_sampling])
    files = [*own_cache.glob("kernels/*/*.rank-*"), *own_cache.glob("kernels/*/check_sampling-*")]
    for file in files:
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
    for file in own_cache.glob("kernels/*/*.copy_finite-*"):
        file.write_bytes(file.read_bytes()[:40])
    after = load_kernels(own_cache, [check_sampling])
    assert after.code.keys() == before.code.keys()
    assert expected_instruction_set(own_cache, [check_sampling]) == SUPPORTED[0]
    check_sampling(after)


@pytest.mark.slow
def test_an_edit_to_one_op_compiles_only_that_op_and_converts_no_weights(own_cache, tiny, tmp_path):
    source = shutil.copytree(Path(octavo.__file__).parent, tmp_path / "source/octavo")
    with (source / "backends/cpu/ops/attention.py").open("a") as file:
        file.write("# edited\n")
    before = set(own_cache.rglob("*"))
    command = [sys.executable, "-m", "octavo", "prepare", tiny(), f"--cache-dir={own_cache}"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source.parent)}, check=True)
    added = sorted(path.name.partition("-")[0] for path in set(own_cache.rglob("*")) - before)
    assert added == [
        "check_dense",
        *(f"octavo.backends.cpu.ops.attention.{x}" for x in ("attend", "count_tasks")),
    ]
