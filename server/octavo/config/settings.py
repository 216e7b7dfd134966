"""Every setting, and how flags, environment variables and a YAML file combine into them."""

import difflib
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SecretStr,
    ValidationError,
)

from octavo.config.vllm_flags import hint_for
from octavo.diagnostics.errors import OctavoError

log = logging.getLogger(__name__)

ENVIRONMENT_PREFIX = "OCTAVO_"
_TEXT_TAG = "tag:yaml.org,2002:str"
# What Kubernetes injects for a Service whose name starts with "octavo".
_SERVICE_LINK = re.compile(
    r"OCTAVO_(\w+_)?(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)"
)
# After a name, text that YAML takes for a comment or an anchor. A real comment starts with "# ".
_SWALLOWED_VALUE = re.compile(r"[ \t]*:[ \t]+([#&]\S.*?)(?:[ \t]+#.*)?[\r\n\0]")
# In PyYAML's messages, what it quotes from the file, as opposed to YAML's own punctuation.
_QUOTED_TEXT = re.compile(r""" (['"])(?!<\w[\w ]*>'|(\\t|[-,:?\]}])')(?:\\.|.)+?\1""")

_any_case = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_json_text = BeforeValidator(
    lambda value: yaml.safe_load(value) if isinstance(value, str) else value
)
_commas = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)
_fp8_alias = AfterValidator(lambda name: "fp8_e4m3" if name == "fp8" else name)
_UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Format = Annotated[str, _any_case]
Options = Annotated[dict[str, Any], _json_text]


def _default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "octavo"


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    model: str = Field(min_length=1)
    """A Hugging Face id or a folder."""
    revision: str | None = None
    """A branch, tag or commit of a Hugging Face model."""
    served_model_name: str | None = None
    """The model's name in the API. Default: as given."""
    chat_template: _UserPath | None = None
    """A Jinja file to use in place of the model's chat template."""

    backend: Annotated[Literal["auto", "cpu", "openvino", "hpu", "vllm"], _any_case] = "auto"
    """What runs the model."""
    weights: Format = "auto"
    """The weights' number format."""
    kv_cache_dtype: Annotated[Format, _fp8_alias] = "auto"
    """The KV cache's number format."""
    kv_cache_size: Annotated[ByteSize, Field(gt=0)] | None = None
    """Memory for the KV cache, such as 2GiB. Default: from the memory available."""
    threads: PositiveInt | None = None
    """Compute threads. Default: the cores available."""
    max_model_len: Annotated[int, Field(ge=2)] | None = None
    """Most tokens in a prompt and its reply. Default: the model's context."""
    max_num_seqs: PositiveInt = 64
    """Most sequences that run at once."""
    max_num_batched_tokens: PositiveInt | None = None
    """Most tokens in one step. Default: the back end's choice."""
    speculation: Annotated[Literal["lookup", "none"], _any_case] = "lookup"
    """Speculative decoding by prompt lookup, which is faster and gives the same output."""
    draft_model: Annotated[str, Field(min_length=1)] | None = None
    """A smaller model with the same tokenizer, whose draft tokens speed up a few users."""
    cache_dir: _UserPath = Field(default_factory=_default_cache_dir)
    """Where converted models and compiled kernels are kept. Default: ~/.cache/octavo."""

    openvino_device: str = "CPU"
    """OpenVINO's device, such as CPU or GPU.1."""
    openvino_properties: Options = {}
    """OpenVINO properties for that device, as a JSON object."""

    tensor_parallel_size: PositiveInt = 1
    """How many cards share the model."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of each card's memory that vLLM may use. Default: vLLM's."""
    weights_load_device: Annotated[str, _any_case, Field(pattern=r"^[a-z]+(:\d+)?$")] | None = None
    """Where vLLM loads the unquantized weights, such as cpu."""
    vllm_args: Options = {}
    """More of vLLM's engine arguments, as a JSON object."""

    gaudi_device: Annotated[Literal["gaudi2", "gaudi3"], _any_case] | None = None
    """The Gaudi generation, gaudi2 or gaudi3. Default: the card's."""
    quant_config: _UserPath | None = None
    """Neural Compressor's config, in QUANTIZE mode. Default: $QUANT_CONFIG."""
    gaudi_aligned_scales: bool = False
    """Round an FP8 checkpoint's scales to those that Gaudi applies in hardware."""
    gaudi_skip_warmup: bool = False
    """Start sooner, and compile during the first requests instead."""

    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on."""
    api_key: Annotated[SecretStr, Field(min_length=1)] | None = None
    """A key that clients must send. Default: $VLLM_API_KEY, or none."""
    allowed_origins: Annotated[list[str], _commas] = []
    """Origins whose web pages may call the API, separated by commas."""
    max_queued_requests: NonNegativeInt = 256
    """Most sequences that wait, beyond those running. More get a 429."""
    drain_timeout: NonNegativeFloat = 25
    """Seconds that accepted requests get to finish after SIGTERM."""
    stall_timeout: PositiveFloat = 120
    """Seconds without progress after which the worker is replaced."""
    start_timeout: PositiveFloat = 6 * 3600
    """Seconds that a worker gets to download, convert, load and warm up."""
    start_stall_timeout: PositiveFloat = 600
    """Seconds without progress after which such a start is given up."""
    log_format: Annotated[Literal["text", "json"], _any_case] = "text"
    """How log lines are written."""

    _sources: dict[tuple[str, str | None], Any] = PrivateAttr({})

    @property
    def names(self) -> list[str]:
        return [self.served_model_name or self.model]

    @property
    def sources(self) -> dict[tuple[str, str | None], Any]:
        """The `Source` that each name and revision first led to. Copies share it."""
        return self._sources


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def load_settings(
    flags: Mapping[str, object], environment: Mapping[str, str], config: Path | None
) -> Settings:
    """Flags win over the environment, which wins over the file."""
    given: dict[str, tuple[object, str]] = {}  # each with where it came from, for messages
    if "VLLM_API_KEY" in environment:  # or a unit file copied from vLLM would start an open server
        given["api_key"] = environment["VLLM_API_KEY"], "VLLM_API_KEY"
    if config:
        for key, value in _read_config(config).items():
            if value is not None:
                given[str(key).replace("-", "_")] = value, f"{key!r} in {config}"
    for variable, text in environment.items():
        is_link = _SERVICE_LINK.match(f"{variable}={text}")
        if variable.startswith(ENVIRONMENT_PREFIX) and not is_link and variable != "OCTAVO_CONFIG":
            given[variable.removeprefix(ENVIRONMENT_PREFIX).lower()] = text, variable
    given |= {name: (value, flag_name(name)) for name, value in flags.items() if value is not None}
    if "model" not in given:
        raise OctavoError("Name a model: a Hugging Face id or a folder, or `model` in the config.")
    try:
        return Settings.model_validate({name: value for name, (value, _) in given.items()})
    except yaml.YAMLError:
        raise OctavoError("A setting that takes a JSON object was given something else.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] != "extra_forbidden":
            raise OctavoError(f"{given[name][1]}: {problem['msg']}.") from None
        close = difflib.get_close_matches(name, Settings.model_fields, n=1)
        hint = hint_for(name) or (f"Did you mean {close[0]}?" if close else "")
        raise OctavoError(f"{given[name][1]} is not a setting. {hint}".strip()) from None


class _StrictLoader(yaml.SafeLoader):
    """Refuses repeated keys, and keeps text as it was written: YAML reads a revision 012345 as
    octal, and an API key #Zq81x as nothing."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [str(key.value).replace("-", "_") for key, _ in node.value]
        for name, (key, value) in zip(names, node.value, strict=True):
            if names.count(name) > 1:
                raise yaml.MarkedYAMLError(
                    problem=f"{name} is set twice", problem_mark=key.start_mark
                )
            if name in Settings.model_fields and value.tag.endswith(
                (":int", ":float", ":bool", ":timestamp")
            ):
                value.tag = _TEXT_TAG
            if name == "api_key" and value.tag.endswith(":null"):
                end = key.end_mark
                if written := _SWALLOWED_VALUE.match(end.buffer, end.pointer):
                    log.warning("api_key is taken as written, with its leading %s", written[1][0])
                    value.tag, value.value = _TEXT_TAG, written[1]
        return super().construct_mapping(node, deep)


def _read_config(path: Path) -> dict[object, object]:
    try:
        content = yaml.load(path.read_bytes(), _StrictLoader)
    except OSError as error:
        raise OctavoError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:  # its full text would quote the line, perhaps a key
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        problem, quotes = _QUOTED_TEXT.subn("", error.problem or "")
        advice = " Put a value that holds punctuation in single quotes." if quotes else ""
        raise OctavoError(f"{path}, line {line}: {problem}.{advice}") from None
    except yaml.YAMLError:
        raise OctavoError(f"{path} is not UTF-8 or UTF-16 text.") from None
    if not isinstance(content, dict | None):
        raise OctavoError(f"{path} must hold lines of the form `name: value`.")
    return content or {}


def read_user_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OctavoError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise OctavoError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
