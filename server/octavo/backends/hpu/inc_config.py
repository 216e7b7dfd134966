"""INC's config file, read strictly: INC ignores most mistakes, or meets them after a load."""

import codecs
import difflib
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    StrictBool,
    Tag,
    ValidationError,
    model_validator,
)

from octavo.backends.hpu.scales import METHODS, Method, Rule
from octavo.config.settings import read_user_text
from octavo.diagnostics.errors import OctavoError

_upper = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)
# INC takes "true" and "false" as well, but not for every key.
_Switch = Annotated[
    StrictBool,
    BeforeValidator(lambda value: {"true": True, "false": False}.get(str(value).lower(), value)),
]
_OLD_NAMES = {"whitelist": "allowlist", "blacklist": "blocklist"}


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object, in braces")
        for key in given:
            if _OLD_NAMES.get(key, key) not in cls.model_fields:
                close = difflib.get_close_matches(key.lower(), cls.model_fields, n=1)
                fix = f'Did you mean "{close[0]}"?' if close else "Remove it."
                raise ValueError(f'"{key}" is not a key that INC reads. {fix}')
        return given


class Modules(_Section):
    names: list[re.Pattern[str]] = []
    types: list[str] = []

    def match(self, name: str, kind: str) -> bool:
        return kind in self.types or any(pattern.search(name) for pattern in self.names)


class _TensorScaling(_Section):
    granularity: Annotated[str, _upper] | None = None
    scale_value_type: Annotated[str, _upper] | None = None
    rounding_method: Annotated[str, _upper] | None = None
    backoff: PositiveFloat | None = None
    params: dict[str, Any] | None = None

    def over(self, usual: Rule) -> Rule:
        return usual._replace(**self.model_dump(include=set(Rule._fields), exclude_none=True))


class _Scaling(_Section):
    weight: _TensorScaling = _TensorScaling()
    activation: _TensorScaling = _TensorScaling()

    def over(self, usual: Method) -> Method:
        return Method(self.weight.over(usual.weight), self.activation.over(usual.activation))


class _ScalingByModule(_Section):
    default: _Scaling
    nodes: dict[str, _Scaling] = {}
    layers: dict[str, _Scaling] = {}
    layer_types: dict[str, _Scaling] = {}

    def methods(self) -> list[Method]:
        usual = self.default.over(Method(Rule(), Rule()))
        others = *self.nodes.values(), *self.layers.values(), *self.layer_types.values()
        return [usual, *(other.over(usual) for other in others)]

    @model_validator(mode="after")
    def _refuse_new_methods(self) -> Self:
        if not set(self.methods()) <= set(METHODS.values()):
            raise ValueError(
                "each pair of weight and activation must equal one of INC's named methods, "
                "apart from backoff and params"
            )
        return self


def _known_method(name: str) -> str:
    if name.upper() not in METHODS:
        raise ValueError(f'"{name}" is unknown. Choose from: {", ".join(METHODS).lower()}')
    return name.upper()


_ScaleMethod = Annotated[
    Annotated[str, AfterValidator(_known_method), Tag("")]
    | Annotated[_ScalingByModule, Tag("object")],
    Discriminator(lambda value: "object" if isinstance(value, dict) else ""),
]


class IncConfig(_Section):
    mode: Literal["MEASURE", "QUANTIZE"]  # the plugin compares it with case, unlike INC
    dump_stats_path: str = ""
    observer: Literal["maxabs", "maxabs_per_channel"] = "maxabs"
    scale_method: _ScaleMethod = "MAXABS_HW"
    fp8_config: Annotated[Literal["E4M3", "E5M2"], _upper] = "E4M3"
    hp_dtype: Annotated[Literal["BF16", "FP16", "FP32"], _upper] = "BF16"
    allowlist: Modules = Field(Modules(), validation_alias=AliasChoices("allowlist", "whitelist"))
    blocklist: Modules = Field(Modules(), validation_alias=AliasChoices("blocklist", "blacklist"))
    measure_exclude: Annotated[Literal["NONE", "INPUT", "OUTPUT", "PARAMS", "ALL"], _upper] = (
        "OUTPUT"
    )
    scale_format: Annotated[Literal["SCALAR", "CONST"], _upper] = "SCALAR"
    device_for_scales: Annotated[Literal["GAUDI2", "GAUDI3", ""], _upper] = ""
    recalc_scales: _Switch = False
    ignore_modules_wo_measures: _Switch = False
    use_qdq: _Switch = False
    fake_quant: _Switch = False
    dynamic_quantization: _Switch = False
    measure_on_hpu: _Switch = True
    row_parallel_linear_allreduce_quantization: StrictBool = False
    seperate_measure_files: StrictBool = True  # INC's spelling
    calibration_sample_interval: NonNegativeInt = 0
    scale_params: dict[str, Any] = {}
    mod_dict: dict[str, Any] = Field({}, max_length=0)
    # INC reads neither, but Intel's own configs have them.
    method: Any = None
    quantize_weight: Any = None

    @property
    def methods(self) -> list[Method]:
        """The default first."""
        chosen = self.scale_method
        return [METHODS[chosen]] if isinstance(chosen, str) else chosen.methods()

    @property
    def method_name(self) -> str:
        return next(name for name, method in METHODS.items() if method == self.methods[0])

    @property
    def needs_measurements(self) -> bool:
        fixed = all(method.weight.scale_value_type == "FIXED_VALUE" for method in self.methods)
        return not (fixed or self.dynamic_quantization)

    @property
    def reuses_scales(self) -> bool:
        return isinstance(self.scale_method, str) and not self.recalc_scales

    @property
    def quantizes_cache(self) -> bool:
        return self.selects("model.layers.0.self_attn.attn.impl.k_cache", "VLLMKVCache")

    def selects(self, name: str, kind: str) -> bool:
        """Whether INC quantizes the module of this name and class."""
        allows_all = not (self.allowlist.names or self.allowlist.types)
        allowed = allows_all or self.allowlist.match(name, kind)
        return allowed and not self.blocklist.match(name, kind)


def read_keys(path: Path) -> dict[str, Any]:
    """The file's content as it was written."""
    text = read_user_text(path)
    if path.read_bytes().startswith(codecs.BOM_UTF8):
        raise OctavoError(
            f"{path} starts with a byte order mark, which INC cannot read. "
            "Save it as UTF-8 without BOM."
        )
    try:
        keys = json.loads(text)
    except json.JSONDecodeError as error:
        raise OctavoError(
            f"{path} is not JSON: {error.msg} at line {error.lineno}, column {error.colno}."
        ) from None
    if not isinstance(keys, dict):
        raise OctavoError(f'{path} must hold a JSON object, such as {{"mode": "QUANTIZE"}}.')
    return keys


def parse_config(keys: dict[str, Any], origin: object) -> IncConfig:
    try:
        return IncConfig.model_validate(keys)
    except ValidationError as error:
        problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"] if part not in ("", "object"))
    given = json.dumps(problem["input"])
    if place == "mode":
        found = "missing" if problem["type"] == "missing" else given
        cause = f'mode is {found}. Write "mode": "QUANTIZE", in capitals'
    elif problem["type"] == "list_type":
        cause = f"{place} must be a list. Write [{given}]"
    else:
        cause = f"{place}: " * bool(place) + problem["msg"].removeprefix("Value error, ")
    raise OctavoError(f"{origin}: {cause}" + "." * (cause[-1] not in ".?"))


def read_config(path: Path) -> IncConfig:
    return parse_config(read_keys(path), path)
