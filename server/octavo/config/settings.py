"""Every setting, in the groups that `--help` shows."""

import os
import re
from decimal import Decimal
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
)

from octavo.diagnostics.errors import OctavoError

_ABBREVIATED = re.compile(r"(\d+(?:\.\d+)?)([kmgt])", re.IGNORECASE)


def expand_count(value: object) -> object:
    """As vLLM reads a number: 4k is 4,000, and 4K is 4,096."""
    if not (isinstance(value, str) and (parts := _ABBREVIATED.fullmatch(value.strip()))):
        return value
    number, unit = parts.groups()
    return int(Decimal(number) * (1000 if unit.islower() else 1024) ** " kmgt".index(unit.lower()))


def split_list(value: object) -> object:
    """Text holds a JSON array, or items separated by commas."""
    if not isinstance(value, str):
        return value
    return yaml.safe_load(value) if value.lstrip().startswith("[") else value.split(",")


_any_case = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_json_text = BeforeValidator(
    lambda value: yaml.safe_load(value) if isinstance(value, str) else value
)
_one_or_more = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_count = BeforeValidator(expand_count)
_auto = BeforeValidator(lambda value: None if str(value).lower() in ("auto", "-1") else value)
_fp8_alias = AfterValidator(lambda name: "fp8_e4m3" if name == "fp8" else name)
_UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Format = Annotated[str, _any_case]
Options = Annotated[dict[str, Any], _json_text]


def _default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "octavo"


class _Group(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )


class ModelSettings(_Group):
    """The model"""

    model: str = Field(min_length=1)
    """A Hugging Face id or a folder."""
    revision: str | None = None
    """A branch, tag or commit of a Hugging Face model."""
    served_model_name: Annotated[list[str], _one_or_more] | None = None
    """The model's name in the API, or several. Default: as given."""
    chat_template: _UserPath | None = None
    """A Jinja file to use in place of the model's chat template."""


class BackendSettings(_Group):
    """The back end"""

    backend: Annotated[Literal["auto", "cpu", "openvino", "hpu", "vllm"], _any_case] = "auto"
    """What runs the model."""
    weights: Format = Field("auto", examples=["auto", "int8", "int6", "int5", "int4", "bf16"])
    """The weights' number format."""
    kv_cache_dtype: Annotated[Format, _fp8_alias] = Field(
        "auto", examples=["auto", "fp8_e4m3", "fp8_e5m2", "int8", "bf16", "u8", "f16", "f32"]
    )
    """The KV cache's number format. The last three are for openvino, as is bf16."""
    kv_cache_size: Annotated[ByteSize, Field(gt=0)] | None = None
    """Memory for the KV cache, such as 2GiB. Default: from the memory available."""
    threads: PositiveInt | None = None
    """Compute threads. Default: the cores available."""
    max_model_len: Annotated[Annotated[int, Field(ge=2)] | None, _count, _auto] = None
    """Maximum number of tokens in a prompt and its reply. Default: the model's context."""
    max_num_seqs: PositiveInt = 64
    """Maximum number of sequences that run at once."""
    max_num_batched_tokens: Annotated[PositiveInt | None, _count] = None
    """Maximum number of tokens in one step. Default: the back end's choice."""
    speculation: Annotated[Literal["lookup", "none"], _any_case] = "lookup"
    """Speculative decoding by prompt lookup, which is faster and gives the same output."""
    draft_model: Annotated[str, Field(min_length=1)] | None = None
    """A smaller model with the same tokenizer, whose draft tokens speed up a few users."""


class OpenVinoSettings(_Group):
    """OpenVINO"""

    openvino_device: str = "CPU"
    """OpenVINO's device, such as CPU or GPU.1."""
    openvino_properties: Options = {}
    """OpenVINO properties for that device, as a JSON object."""


class VllmSettings(_Group):
    """The hpu and vllm back ends"""

    tensor_parallel_size: PositiveInt = 1
    """How many cards share the model."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of each card's memory that vLLM may use. Default: vLLM's."""
    weights_load_device: Annotated[str, _any_case, Field(pattern=r"^[a-z]+(:\d+)?$")] | None = None
    """Where vLLM loads the unquantized weights, such as cpu."""
    enforce_eager: bool = False
    """Have vLLM compile no graphs. The other back ends take it too, and have none to skip."""
    vllm_args: Options = {}
    """More of vLLM's engine arguments, as a JSON object."""


class GaudiSettings(_Group):
    """Gaudi"""

    gaudi_device: Annotated[Literal["gaudi2", "gaudi3"], _any_case] | None = None
    """The Gaudi generation. Default: the card's."""
    quant_config: _UserPath | None = None
    """Neural Compressor's config, in QUANTIZE mode. Default: $QUANT_CONFIG."""
    gaudi_aligned_scales: bool = False
    """Round an FP8 checkpoint's scales to those that Gaudi applies in hardware."""
    gaudi_skip_warmup: bool = False
    """Start sooner, and compile during the first requests instead."""


class WorkerSettings(_Group):
    """The queue and the worker"""

    max_queued_requests: NonNegativeInt = 256
    """Maximum number of sequences that wait, beyond those running. More get a 429."""
    stall_timeout: PositiveFloat = 120
    """Seconds without progress after which the worker is replaced."""
    start_timeout: PositiveFloat = 6 * 3600
    """Seconds that a worker gets to download, convert, load and warm up."""
    start_stall_timeout: PositiveFloat = 600
    """Seconds without progress after which such a start is given up."""


class ServerSettings(_Group):
    """The server"""

    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on."""
    api_key: Annotated[SecretStr, Field(min_length=1)] | None = None
    """A key that clients must send. Default: $VLLM_API_KEY, or none."""
    ssl_certfile: _UserPath | None = None
    """A PEM certificate, with its chain. With it, the server speaks HTTPS only."""
    ssl_keyfile: _UserPath | None = None
    """The certificate's private key, if that is not in the same file."""
    allowed_origins: Annotated[list[str], BeforeValidator(split_list)] = []
    """Origins whose web pages may call the API, separated by commas."""
    cache_dir: _UserPath = Field(default_factory=_default_cache_dir)
    """Where converted models and compiled kernels are kept. Default: ~/.cache/octavo."""
    memory_budget: Annotated[ByteSize, Field(gt=0)] | None = None
    """Memory for all models together, such as 12GiB. Default: what is available."""
    drain_timeout: NonNegativeFloat = 25
    """Seconds that accepted requests get to finish after SIGTERM."""
    log_format: Annotated[Literal["text", "json"], _any_case] = "text"
    """How log lines are written."""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _any_case] = "info"
    """warning leaves out the line for each served request. debug adds libraries' lines."""


class Settings(
    ModelSettings,
    BackendSettings,
    WorkerSettings,
    ServerSettings,
    OpenVinoSettings,
    VllmSettings,
    GaudiSettings,
):
    """Of one model. Models behind one address have the same `ServerSettings`."""

    _sources: dict[tuple[str, str | None], Any] = PrivateAttr({})
    _entries: set[Path] = PrivateAttr(set())
    _shared: frozenset[str] | None = PrivateAttr(None)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self.served_model_name or []))) or [self.model]

    @property
    def sources(self) -> dict[tuple[str, str | None], Any]:
        """The `Source` that each name and revision first led to. Copies share it."""
        return self._sources

    @property
    def entries(self) -> set[Path]:
        """Those of the disk cache that were opened with these settings. Copies share it."""
        return self._entries

    @property
    def shared(self) -> frozenset[str] | None:
        """For one of several models, the settings that were given for all of them."""
        return self._shared

    @property
    def log_label(self) -> str:
        """A model that is alone needs none."""
        return "" if self._shared is None else self.names[0]

    def among_several(self, shared: frozenset[str]) -> "Settings":
        self._shared = shared
        return self


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_user_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OctavoError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise OctavoError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
