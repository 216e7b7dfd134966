"""Settings from flags, the environment and files; and what the host allows."""

import os
import re
import string
from pathlib import Path

import pytest

from octavo.backends.plan import Footprint, plan_resources
from octavo.config.host import Host, inspect_host
from octavo.config.loading import load_models
from octavo.config.settings import Settings, flag_name
from octavo.diagnostics.errors import OctavoError

CLEAN = (
    "model: a/b\nport: 9000\nkv_cache_dtype: fp8_e5m2\nkv_cache_size: 2GiB\nrevision: '0123456'\n"
)


def load_settings(*sources):
    (settings,) = load_models(*sources)
    return settings


def from_file(tmp_path, content, flags=(), environment=()):
    (path := tmp_path / "octavo.yaml").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return load_settings(dict(flags), dict(environment), path)


def key_of(settings):
    return settings.api_key and settings.api_key.get_secret_value()


def test_flags_beat_the_environment_which_beats_the_file(tmp_path):
    environment = {"OCTAVO_PORT": "1", "OCTAVO_KV_CACHE_SIZE": "1MiB"}
    settings = from_file(tmp_path, CLEAN, {"port": "2", "host": None}, environment)
    assert (settings.port, settings.kv_cache_size, settings.model, settings.host) == (
        2,
        2**20,
        "a/b",
        "127.0.0.1",
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("9000", '"9000"').replace("fp8_e5m2", "FP8_E5M2").replace("2GiB", "2 GiB"),
        CLEAN.replace("kv_cache_", "kv-cache-").replace("'", ""),
        f"---\n# a comment\n{CLEAN}threads:\n\n",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert from_file(tmp_path, content) == from_file(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CLEAN + "kv_cache_dtyp: bf16",
            r"'kv_cache_dtyp' in .*yaml is not a setting. Did you mean kv_cache_dtype",
        ),
        (CLEAN + "threads: many", r"'threads' in .*yaml: .*integer"),
        (CLEAN + "threads: yes", r"'threads' in .*yaml: .*integer"),
        (CLEAN + "port: 1", "yaml, line 2: port is set twice"),
        (CLEAN + "\tapi_key: hush", "yaml, line 6"),
        ("- a", "name: value"),
        (b"model: caf\xe9", "not UTF-8"),
        ("", "Name a model"),
    ],
)
def test_mistakes_name_the_file_and_cause(tmp_path, content, message):
    with pytest.raises(OctavoError, match=message) as caught:
        from_file(tmp_path, content)
    assert "hush" not in str(caught.value)


def test_unknown_variables_are_errors_but_kubernetes_links_are_not():
    links = {
        "OCTAVO_PORT": "tcp://10.0.0.1:8000",
        "OCTAVO_SERVICE_HOST": "10.0.0.1",
        "OCTAVO_SERVICE_PORT_HTTP": "8000",
        "OCTAVO_PORT_8000_TCP_PROTO": "tcp",
        "OCTAVO_CANARY_SERVICE_PORT": "8000",
    }
    assert load_settings({"model": "a"}, links, None).port == 8000
    with pytest.raises(OctavoError, match="OCTAVO_THREDS is not a setting"):
        load_settings({"model": "a"}, {"OCTAVO_THREDS": "1"}, None)


@pytest.mark.parametrize("variable", ["OCTAVO_API_KEY", "VLLM_API_KEY"])
def test_a_key_in_the_environment_is_never_ignored(variable):
    for key in "Zq81x", "tcp://Zq81x":
        assert key_of(load_settings({"model": "a"}, {variable: key}, None)) == key
    for key in "", " \n":
        with pytest.raises(OctavoError, match=variable):
            load_settings({"model": "a"}, {variable: key}, None)


def test_octavos_own_key_beats_vllms(tmp_path):
    environment = {"VLLM_API_KEY": "theirs"}
    assert key_of(from_file(tmp_path, CLEAN + "api_key: ours", (), environment)) == "ours"
    assert key_of(from_file(tmp_path, CLEAN + "api_key:", (), environment)) == "theirs"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("api_key: #Zq81x", "#Zq81x"),
        ("api-key :  #Zq81x  # a comment\r\nthreads: 2", "#Zq81x"),
        ("'api_key': &Zq81x \n", "&Zq81x"),
        ("api_key: '#Zq81x'", "#Zq81x"),
        ("api_key: &name Zq81x #comment", "Zq81x"),
        ("api_key: #comment\n  Zq81x", "Zq81x"),
        ("api_key:\n#threads: 2", None),
        ("api_key: null #comment", None),
        ("api_key:  # none yet", None),
    ],
)
def test_a_key_in_the_file_is_taken_as_written(tmp_path, line, key, encoding):
    assert key_of(from_file(tmp_path, (CLEAN + line).encode(encoding))) == key


@pytest.mark.parametrize(
    "shape", ["{0}Zq81x", "{0}Zq81x{0}", "{0}{0}Zq81x", "Zq81x{0}", "!{0}Zq81x"]
)
def test_no_punctuation_opens_the_server_or_shows_the_key(tmp_path, shape):
    for key in map(shape.format, string.punctuation):
        try:
            settings = from_file(tmp_path, f"{CLEAN}api_key: {key}\n")
        except OctavoError as error:
            assert "q81" not in str(error), key
            assert re.search("yaml, line [67]|'api_key' in", str(error))
        else:
            assert "Zq81x" in (key_of(settings) or ""), key


def test_every_setting_is_in_the_manual():
    manual = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{flag_name(name)}`" not in manual] == [
        "model"
    ]


CGROUPS = {
    "v2, limited above": {
        "proc/self/cgroup": "0::/pod/box",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/box/memory.max": "max",
        "sys/fs/cgroup/pod/cpu.max": "250000 100000",
        "sys/fs/cgroup/pod/memory.max": "1000000",
    },
    "v1, with the host's path": {
        "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n0::/",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000",
    },
}


@pytest.mark.parametrize("name", CGROUPS)
def test_container_limits_beat_a_large_hosts_totals(name, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert inspect_host(tmp_path).cores == 64
    for path, content in CGROUPS[name].items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(content + "\n")
    host = inspect_host(tmp_path)
    assert (host.cores, host.memory_bytes) == (2, 1000000)


def plan(memory_gib=16, **settings):
    host = Host(2, "", int(memory_gib * 2**30), "the container's memory limit", 1)
    sizes = Footprint(weight_bytes=2**29, token_bytes=2**15, block_tokens=16)
    return plan_resources(
        Settings(model="a", **settings), host, sizes, threads=2, context_tokens=8192
    )


def test_the_cache_fits_the_memory_limit():
    resources = plan(memory_gib=2)
    assert resources.max_model_len == 8192
    assert resources.block_count * 2**19 + 2**29 + 600 * 2**20 < 2 * 2**30
    with pytest.raises(OctavoError, match=r"Too little memory: 1.0 GiB \(the container's"):
        plan(memory_gib=1)


def test_a_small_cache_announces_a_smaller_context_or_refuses():
    resources = plan(kv_cache_size="16MiB")
    assert resources.max_model_len == 512
    assert "--kv-cache-size 256MiB" in resources.reasons["Context"]
    with pytest.raises(OctavoError, match="holds 512 tokens, not 1000"):
        plan(kv_cache_size="16MiB", max_model_len=1000)
    with pytest.raises(OctavoError, match="past the model's context"):
        plan(max_model_len=9000)
