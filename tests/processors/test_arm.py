"""Octavo on arm64 under qemu, which runs the real machine code, against this machine's."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import models

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".arm/bin/emulated"
CPUS = {  # as qemu names them
    "NEON i8mm": "max,sve=off,sme=off,pauth-impdef=on",
    "NEON dotprod": "neoverse-n1",
    "portable": "cortex-a72",
}
GLIBCS = [f"_2_{minor}" for minor in range(17, 42)]
_OTHER_OPS = (
    "kernel_checks:check_experts",
    "kernel_checks:check_recurrent",
    "kernel_checks:check_convolution",
    "kernel_checks:check_norms_across_heads",
    "pooling.checks:check_encoder",
)
_CHECK = """
import pathlib, pkgutil, sys
from octavo.simd.kernel_cache import load_kernels
check = pkgutil.resolve_name(f"octavo.backends.cpu.{sys.argv[2]}")
print(load_kernels(pathlib.Path(sys.argv[1]), [check]).instruction_set.name)
"""


def on(name):
    return {"QEMU_CPU": CPUS[name], "PYTHONPATH": str(ROOT / "server")}


def output_of(name, script, *arguments):
    command = [PYTHON, "-c", script, *arguments]
    return subprocess.check_output(command, env=os.environ | on(name), text=True).strip()


@pytest.mark.parametrize("name", CPUS)
def test_each_cpu_gets_its_instruction_set(name):
    assert output_of(name, "from octavo.simd.target import TARGET; print(TARGET.name)") == name


def test_a_completion_has_the_bits_that_it_has_here(serve):
    """The start also checks attention, MLPs and sampling against NumPy, in every format."""
    body = {"prompt": "The capital of France is Paris, and the capital of Italy is"}
    body |= {"max_tokens": 4, "logprobs": 3, "echo": True}
    (expected,) = serve(model=models.SMOL).complete(**body).json()["choices"]
    server = serve(model=models.SMOL, python=PYTHON, environment=on("NEON i8mm"), wait=False)
    server.http.timeout = None
    while server.status() != 200:  # for minutes, so seldom
        time.sleep(3)
    assert "with NEON i8mm kernels" in server.log
    assert "failed their check" not in server.log
    assert server.complete(**body).json()["choices"] == [expected]
    assert "Italy is Rome" in expected["text"]


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("NEON dotprod", "coded_checks:check_narrow"),
        ("NEON dotprod", "coded_checks:check_imported"),
        *(pytest.param("NEON i8mm", check, marks=pytest.mark.slow) for check in _OTHER_OPS),
    ],
)
def test_the_other_kernels_match_numpy(name, check, cache_dir):
    assert output_of(name, _CHECK, cache_dir, check) == name


@pytest.mark.parametrize(
    "platforms",
    [["macosx_15_0_arm64"], [f"manylinux{x}_aarch64" for x in ("2014", *GLIBCS)]],
    ids=["macOS", "Linux"],
)
def test_the_cpu_images_pins_have_wheels(platforms, tmp_path):
    lines = [x for name in ("", "-cpu") for x in (ROOT / f"constraints{name}.txt").open()]
    (pins := tmp_path / "pins.txt").write_text(
        "".join({x.split("==")[0]: x for x in lines}.values())
    )
    command = [sys.executable, "-m", "pip", "install", "--dry-run", f"--target={tmp_path}"]
    command += ["--python-version=3.15", "--only-binary=:all:", f"--constraint={pins}"]
    subprocess.run([*command, *(f"--platform={x}" for x in platforms), ROOT], check=True)
