"""How flags, environment variables and a YAML file combine into each model's settings."""

import difflib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from octavo.config.foreign_flags import GPU_MEMORY_HINT, find_foreign
from octavo.config.settings import ServerSettings, Settings, flag_name, split_list
from octavo.config.yaml_file import read_config
from octavo.diagnostics.errors import OctavoError

log = logging.getLogger(__name__)

ENVIRONMENT_PREFIX = "OCTAVO_"
# What Kubernetes injects for a Service whose name starts with "octavo".
_SERVICE_LINK = re.compile(
    r"OCTAVO_(\w+_)?(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)"
)
_OF_ONE_MODEL = "revision", "served_model_name", "chat_template", "draft_model", "quant_config"


class _Given(NamedTuple):
    value: Any
    origin: str  # for messages


type _Layer = dict[str, _Given]


def load_models(
    flags: Mapping[str, object], environment: Mapping[str, str], config: Path | None
) -> list[Settings]:
    """Flags win over the environment, which wins over the file. An entry of `models` wins over all.

    A flag that is not a setting is under its own spelling, and `model` may be a list."""
    reader = _Reader()
    shared = reader.layer(_from_vllm(environment))
    listed: list[_Layer] = []
    for layer in (
        reader.mapping(read_config(config), str(config)) if config else {},
        reader.layer(_from_environment(environment)),
        reader.layer(_from_flags(flags)),
    ):
        listed = reader.take_models(layer, listed)
        shared |= layer
    if not (listed or reader.problems):
        raise OctavoError("Name a model: a Hugging Face id or a folder, or `model` in the config.")
    if len(listed) > 1:
        reader.problems += [
            f"{shared.pop(name).origin} is for one model. Set it in that model's entry of "
            "`models`, in a --config file."
            for name in _OF_ONE_MODEL
            if name in shared
        ]
    models = [settings for own in listed if (settings := reader.validate(shared | own))]
    if reader.problems:
        raise reader.failure(shared)
    if len(models) == 1:
        return models
    _refuse_repeated_names(models)
    pairs = zip(models, listed, strict=True)
    return [settings.among_several(frozenset(shared.keys() - own)) for settings, own in pairs]


def _from_vllm(environment: Mapping[str, str]) -> _Layer:
    """Or a unit file copied from vLLM would start an open server, with another size of cache."""
    given = {}
    if "VLLM_API_KEY" in environment:
        given["api_key"] = _Given(environment["VLLM_API_KEY"], "VLLM_API_KEY")
    if (gibibytes := environment.get("VLLM_CPU_KVCACHE_SPACE", "").strip()) not in ("", "0"):
        log.info("VLLM_CPU_KVCACHE_SPACE sets the default of --kv-cache-size")
        given["kv_cache_size"] = _Given(f"{gibibytes}GiB", "VLLM_CPU_KVCACHE_SPACE")
    return given


def _from_environment(environment: Mapping[str, str]) -> _Layer:
    return {
        variable.removeprefix(ENVIRONMENT_PREFIX).lower(): _Given(text, variable)
        for variable, text in environment.items()
        if variable.startswith(ENVIRONMENT_PREFIX)
        and variable != "OCTAVO_CONFIG"
        and not _SERVICE_LINK.match(f"{variable}={text}")
    }


def _from_flags(flags: Mapping[str, object]) -> _Layer:
    given = {}
    for name, value in flags.items():
        if name == "model" and isinstance(value, tuple | list):
            if value:
                given["models"] = _Given(list(value), "MODEL")
        elif value is not None and value != ():
            given[name] = _Given(value, name if name.startswith("-") else flag_name(name))
    return given


def _refuse_repeated_names(models: list[Settings]) -> None:
    numbers: dict[str, int] = {}
    for number, settings in enumerate(models, 1):
        for name in settings.names:
            if (first := numbers.setdefault(name, number)) != number:
                raise OctavoError(
                    f"Models {first} and {number} have the same name. Give each its own "
                    "served_model_name, under `models` in a --config file."
                )


class _Reader:
    """Gathers problems, so that a pasted command need not fail one flag at a time."""

    def __init__(self) -> None:
        self.problems: list[str] = []

    def mapping(self, content: dict[object, object], place: str) -> _Layer:
        return self.layer(
            {
                str(key): _Given(value, f"{key!r} in {place}")
                for key, value in content.items()
                if value is not None
            }
        )

    def layer(self, given: _Layer) -> _Layer:
        """Under the settings' own names, with other servers' translated."""
        own: _Layer = {}
        translated: _Layer = {}
        for spelling, (value, origin) in given.items():
            name = spelling.replace("-", "_")
            if name in Settings.model_fields or name == "models":
                own[name] = _Given(value, origin)
            elif not (flag := find_foreign(spelling)):
                self.problems.append(f"{origin} is not a setting.{_nearest(spelling)}")
            elif (meaning := flag.translate(value)) is None:
                self.problems.append(f"{origin} is {flag.server}'s. {flag.hint}")
            else:
                translated |= {name: _Given(value, origin) for name, value in meaning.items()}
        return translated | own

    def take_models(self, layer: _Layer, earlier: list[_Layer]) -> list[_Layer]:
        """What each model has of its own. One that was in the `earlier` list keeps its entry."""
        one, several = layer.pop("model", None), layer.pop("models", None)
        if one and several:
            self.problems.append(
                f"{one.origin} cannot go with {several.origin}. List them all there."
            )
        entries = self._entries(several) if several else [{"model": one}] if one else []
        known = {
            name: entry
            for entry in reversed(earlier)
            for name in (str(entry["model"].value), *_names_in(entry))
        }
        return [
            known.get(str(entry["model"].value), entry) if len(entry) == 1 else entry
            for entry in entries
        ] or earlier

    def _entries(self, given: _Given) -> list[_Layer]:
        try:
            items = split_list(given.value)
        except yaml.YAMLError:
            items = None
        if not (items and isinstance(items, list)):
            self.problems.append(f"{given.origin} must be a list of models.")
            return []
        entries = []
        for number, item in enumerate(items, 1):
            place = f"entry {number} of {given.origin}"
            entry = (
                self.mapping(item, place)
                if isinstance(item, dict)
                else {"model": _Given(item, place)}
            )
            self.problems += [
                f"{entry.pop(name).origin} is for the whole server. Move it out of the list."
                for name in ("models", *ServerSettings.model_fields)
                if name in entry
            ]
            if "model" in entry:
                entries.append(entry)
            else:
                self.problems.append(f"There is no `model` in {place}.")
        return entries

    def validate(self, given: _Layer) -> Settings | None:
        try:
            return Settings.model_validate({name: value for name, (value, _) in given.items()})
        except yaml.YAMLError:
            self.problems.append("A setting that takes JSON was given something else.")
        except ValidationError as error:
            causes = {str(problem["loc"][0]): problem["msg"] for problem in error.errors()}
            self.problems += [f"{given[name].origin}: {cause}." for name, cause in causes.items()]
        return None

    def failure(self, shared: _Layer) -> OctavoError:
        # The back end would refuse this common flag next, unless it runs vLLM.
        if "gpu_memory_utilization" in shared and not shared.keys() & {"backend", "gaudi_device"}:
            origin = shared["gpu_memory_utilization"].origin
            self.problems.append(f"{origin} is only for hpu and vllm. {GPU_MEMORY_HINT}")
        return OctavoError(listing(list(dict.fromkeys(self.problems))))


def listing(problems: list[str]) -> str:
    heading = [f"{len(problems)} settings cannot be used:"] if len(problems) > 1 else []
    return "\n  ".join(heading + problems)


def _names_in(entry: _Layer) -> list[str]:
    names = entry["served_model_name"].value if "served_model_name" in entry else []
    return list(map(str, names if isinstance(names, list) else [names]))


def _nearest(spelling: str) -> str:
    """Only for what looks like a slip: another server's flag may resemble an unrelated one."""
    name = spelling.lstrip("-").replace("-", "_")
    close = difflib.get_close_matches(name, [*Settings.model_fields, "models"], n=1, cutoff=0.8)
    spell = flag_name if spelling.startswith("-") else str
    return f" Did you mean {spell(close[0])}?" if close else ""
