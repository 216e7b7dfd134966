"""The servers that Octavo is compared with. Each function converts the model once, into
`exports/`, and returns a command with `{port}` in it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub

HERE = Path(__file__).parent
EXPORTS = HERE / "exports"
VLLM_VENV = HERE.parent / ".venv-vllm"
CORES = sorted(os.sched_getaffinity(0))
HAS_AVX512 = "avx512f" in Path("/proc/cpuinfo").read_text()
_EXPORT = (
    "import sys; sys.modules['openvino_telemetry'] = None; "
    "from optimum.commands.optimum_cli import main; main()"
)


# A random Gemma has another family's tokenizer.
_CONVERT = """
import convert_hf_to_gguf
from conversion.gemma import Gemma4Model as Gemma
own = Gemma.set_vocab
Gemma.set_vocab = lambda self: (
    Gemma._set_vocab_gpt2 if self.hparams["bos_token_id"] == 1 else own
)(self)
convert_hf_to_gguf.main()
"""


def genai(model: str) -> str:
    folder = EXPORTS / Path(model).name
    if not (folder / "openvino_tokenizer.xml").exists():
        options = "--task", "text-generation-with-past", "--weight-format", "int8"
        export = "export", "openvino", "-m", model, *options, folder
        subprocess.run([sys.executable, "-c", _EXPORT, *export], check=True)
    return shlex.join([sys.executable, str(HERE / "genai_peer.py"), str(folder)]) + " {port}"


def vllm(model: str, cache: str = "auto") -> str:
    """With W8A8 weights, but for experts and hybrids, which get the checkpoint as it is."""
    source, folder = _snapshot(model), EXPORTS / f"{Path(model).name}-w8a8"
    config = json.loads((source / "config.json").read_text())
    if config.keys() & {"num_experts_per_tok", "linear_num_key_heads"}:
        folder = source
    elif not (folder / "config.json").exists():
        _write_w8a8(source, folder)
    environment = {
        "VLLM_CPU_KVCACHE_SPACE": 4,
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": 1,
        "LD_PRELOAD": VLLM_VENV / "lib/libiomp5.so",  # as its manual advises
    }
    command = [f"{name}={value}" for name, value in environment.items()]
    # The CPU build's `vllm` command fails, looking for its version under another name.
    command += [str(VLLM_VENV / "bin/python"), "-m", "vllm.entrypoints.openai.api_server"]
    command += [f"--model={folder}", f"--kv-cache-dtype={cache}", "--max-model-len=4096"]
    if not HAS_AVX512 and "linear_num_key_heads" not in config:  # a gated delta net needs bfloat16
        command += ["--dtype=float32"]  # bfloat16 is no quicker there
    return shlex.join(["env", *command, "--host=127.0.0.1"]) + " --port {port}"


def llama_cpp(model: str, checkout: Path, file: Path | None = None) -> str:
    """`checkout` holds llama.cpp's source, and a native build of llama-server under `build/`."""
    file = file or EXPORTS / f"{Path(model).name}-q8_0.gguf"
    if not file.exists():
        EXPORTS.mkdir(exist_ok=True)
        options = _snapshot(model).resolve(), "--outtype=q8_0", "--outfile", file.resolve()
        if "qwen3_5_text" in (options[0] / "config.json").read_text():
            options += ("--no-mtp",)  # which plain decoding does not use
        convert = VLLM_VENV / "bin/python", "-c", _CONVERT
        subprocess.run([*convert, *options], cwd=checkout, check=True)
    server = shlex.join([str(checkout / "build/bin/llama-server"), "-m", str(file)])
    return f"{server} -t {len(CORES)} -np 16 -c 49152 --host 127.0.0.1 --port {{port}}"


def _snapshot(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    patterns = ["*.json", "*.txt", "*.safetensors"]
    return Path(
        huggingface_hub.snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*")
    )


def _write_w8a8(source: Path, folder: Path) -> None:
    """compressed-tensors: int8 weights scaled by row, and activations by token as they come."""
    import torch
    from safetensors.torch import load_file, save_file

    ignored = shutil.ignore_patterns("*.safetensors*", "config.json")
    shutil.copytree(source, folder, ignore=ignored, dirs_exist_ok=True)
    tensors = {}
    for file in source.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            if name.endswith("_proj.weight"):
                scale = tensor.float().abs().amax(1, keepdim=True).clamp_min(1e-12) / 127
                tensors[f"{name}_scale"] = scale
                tensor = (tensor / scale).round().to(torch.int8)
            tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors")
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }
    (folder / "config.json").write_text(json.dumps(config))
