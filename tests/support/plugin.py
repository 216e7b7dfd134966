"""The real vllm-gaudi on a CPU. No registry has it, so its tests run only where someone has
installed it beside the vLLM that it pairs with."""

import importlib.util
import os
import sysconfig
from pathlib import Path

import pytest

from octavo.backends.hpu.device import detect_gaudi
from support.servers import VLLM_VENV

PAIRED = VLLM_VENV / "paired"
MARKS = [
    pytest.mark.vllm,
    pytest.mark.skipif(
        not (PAIRED / "vllm_gaudi").exists(), reason="needs vllm-gaudi in .venv-vllm/paired"
    ),
]
ON_A_CARD = [
    pytest.mark.gaudi,
    pytest.mark.skipif(
        not (detect_gaudi() and importlib.util.find_spec("vllm_gaudi")),
        reason="needs a Gaudi 2 or Gaudi 3 card, and vllm-gaudi",
    ),
]
FLAGS = "--backend=hpu", "--gaudi-device=gaudi2", '--vllm-args={"enforce_eager": true}'
ENVIRONMENT = {
    "PYTHONPATH": f"{Path(__file__).with_name('gaudi_software')}{os.pathsep}{PAIRED}",
    "VLLM_USE_FAKE_HPU": "1",  # the plugin's own switch for tests
    "VLLM_PLUGINS": "hpu,01.hpu_custom_utils,02.hpu_custom_ops",  # its models need torchvision
    "INC_FOLDER": sysconfig.get_path("purelib"),
    "INC_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "OMP_NUM_THREADS": "1",
}
