"""vLLM's and llama-server's flags: those that Octavo can honour, and a hint for each of the rest.

docs/from-vllm.md and docs/from-llama-cpp.md have the same.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from octavo.config.settings import expand_count

GPU_MEMORY_HINT = "Use --kv-cache-size, such as 2GiB."
_ALWAYS_ON = "Drop it: this is always on."
_PASS_THROUGH = "On the hpu and vllm back ends, pass it in --vllm-args."
_IN_REQUESTS = "Send it in requests. Their defaults are the model's generation_config.json."
_NO_LORA = "Octavo takes no adapter for a request. Give the adapter's folder as the model."
_TEXT_ONLY = "Octavo takes text only: no images or audio."


@dataclass(frozen=True)
class ForeignFlag:
    # The settings that a value amounts to, which may be none. None if Octavo cannot do it.
    translate: Callable[[object], dict[str, object] | None]
    hint: str = ""
    takes_value: bool = True
    server: str = ""


def _text(value: object) -> str:
    return str(value).strip().lower()


def _same(setting: str, *defaults: str, convert: Callable[[object], object] = str) -> ForeignFlag:
    """Octavo has it under another name. `defaults` are values that leave it to the server."""
    return ForeignFlag(lambda value: {} if _text(value) in defaults else {setting: convert(value)})


def _only(values: str, hint: str, takes_value: bool = True) -> ForeignFlag:
    """Octavo already does what these values ask for. A switch that is given is true."""
    return ForeignFlag(
        lambda value: {} if _text(value) in values.split() else None, hint, takes_value
    )


def _lacking(hint: str) -> ForeignFlag:
    return _only("", hint)


_NEEDLESS = ForeignFlag(lambda _: {})
_NEEDLESS_SWITCH = replace(_NEEDLESS, takes_value=False)

_VLLM = {
    "--model": _same("model"),
    "-tp": _same("tensor_parallel_size"),
    "--kv-cache-memory-bytes": _same("kv_cache_size", convert=expand_count),
    "--shutdown-timeout": _same("drain_timeout"),
    "--device": _same("backend", "auto", "cpu", "none"),
    "--enable-prefix-caching --enable-chunked-prefill --enable-prompt-tokens-details "
    "--enable-auto-tool-choice": (_only("true", _ALWAYS_ON, takes_value=False)),
    "--no-enable-prefix-caching": _only(
        "false", f"{_ALWAYS_ON} A request's cache_salt keeps its prefix apart.", takes_value=False
    ),
    "--no-enable-chunked-prefill": _only("false", _ALWAYS_ON, takes_value=False),
    "--tool-call-parser --reasoning-parser --swap-space --task --runner": _NEEDLESS,
    "--enable-log-requests --no-enable-log-requests --disable-log-requests "
    "--disable-log-stats --disable-uvicorn-access-log --trust-remote-code": _NEEDLESS_SWITCH,
    "--dtype": _only("auto", "Drop it for 8-bit weights, or use --weights bf16."),
    "--quantization -q": _only(
        "none", "A quantized checkpoint needs no flag. Use --weights; on Gaudi, --quant-config."
    ),
    "--num-gpu-blocks-override": _lacking(GPU_MEMORY_HINT),
    "--guided-decoding-backend --structured-outputs-config": _only(
        "auto guidance", "Drop it: structured output always uses llguidance."
    ),
    "--speculative-config -sc": _lacking("Use --draft-model. Prompt lookup is on already."),
    "--max-num-queued-reqs": _lacking(
        "Use --max-queued-requests, which does not count those that run."
    ),
    "--download-dir": _lacking("Set HF_HOME."),
    "--hf-token": _lacking("Set HF_TOKEN."),
    "--seed": _only("0 -1", _IN_REQUESTS),
    "--generation-config --override-generation-config": _only("auto", _IN_REQUESTS),
    "--uvicorn-log-level": _same("log_level"),
    "--data-parallel-size -dp": _only("1", "Run several replicas behind a router."),
    "--pipeline-parallel-size -pp": _only("1", "On the vllm back end, pass it in --vllm-args."),
    "--load-format": _only("auto safetensors", _PASS_THROUGH),
    "--block-size --compilation-config -cc": _lacking(_PASS_THROUGH),
    "--tokenizer-mode": _only("auto hf", "Drop it: the tokenizer is read from the model."),
    "--convert": _only("auto none", "Drop it: a model's own files say what it is for."),
    "--enable-lora": _only("false", _NO_LORA, takes_value=False),
    "--lora-modules": _lacking(_NO_LORA),
    "--limit-mm-per-prompt": _lacking(_TEXT_ONLY),
}


_LLAMA_SERVER = {
    "-m -hf -hfr --hf-repo": _same("model"),
    "-c --ctx-size": _same("max_model_len", "0"),
    "-t": _same("threads", "-1"),
    "-np --parallel": _same("max_num_seqs", "-1"),
    "-ub --ubatch-size": _same("max_num_batched_tokens"),
    "-a --alias": _same("served_model_name", convert=lambda names: str(names).split(",")),
    "-md -hfd --model-draft --spec-draft-model": _same("draft_model"),
    "--chat-template-file": _same("chat_template"),
    "--ssl-cert-file": _same("ssl_certfile"),
    "--ssl-key-file": _same("ssl_keyfile"),
    "--cors-origins": _same("allowed_origins"),
    "-fa --flash-attn -b --batch-size": _NEEDLESS,
    "--jinja -cb --cont-batching --cache-prompt --metrics -kvu --kv-unified --no-mmproj "
    "--no-context-shift --embedding --embeddings --rerank --reranking": _NEEDLESS_SWITCH,
    "-ngl --gpu-layers --n-gpu-layers": _only(
        "0 auto", "Drop it. For an Intel GPU, use --backend openvino --openvino-device GPU."
    ),
    "-ctk -ctv --cache-type-k --cache-type-v": _lacking(
        "Use --kv-cache-dtype, for both: int8 for q8_0, and bf16 for f16."
    ),
    "-tb --threads-batch": _only("-1", "Use --threads, which is for prefill too."),
    "-hff --hf-file": _lacking("Name the model as OWNER/REPO:Q4_K_M."),
    "-hft": _lacking("Set HF_TOKEN."),
    "--api-key-file": _lacking("Set OCTAVO_API_KEY, or api_key in a --config file."),
    "--reasoning-format": _only("auto deepseek", "Drop it: reasoning always has its own field."),
    "--pooling": _lacking("Drop it: pooling is read from the model's files."),
    "-n --predict --n-predict -s --temp --temperature --top-k --top-p --min-p --repeat-penalty "
    "--presence-penalty --frequency-penalty --chat-template-kwargs --reasoning-budget": _lacking(
        _IN_REQUESTS
    ),
    "--context-shift": _only(
        "false", "Drop it: a prompt that does not fit gets a 400.", takes_value=False
    ),
    "--mlock --no-mmap": _only(
        "false", "Drop it: weights are mapped, and read at the start.", takes_value=False
    ),
    "--numa": _lacking("Run a replica on each NUMA node."),
    "--models-dir --models-preset": _lacking("Name several models, or list them in --config."),
    "--lora --lora-scaled": _lacking(_NO_LORA),
    "-mm --mmproj": _lacking(_TEXT_ONLY),
}


FOREIGN = {
    name: replace(flag, server=server)
    for server, flags in (("vLLM", _VLLM), ("llama-server", _LLAMA_SERVER))
    for names, flag in flags.items()
    for name in names.split()
}


def find_foreign(spelling: str) -> ForeignFlag | None:
    """Takes a flag, with dashes or underscores, or a key of a config file."""
    name = spelling.replace("_", "-")
    return FOREIGN.get(name if name.startswith("-") else f"--{name}")
