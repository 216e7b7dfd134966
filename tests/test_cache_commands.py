"""`octavo cache`, and entries that go by themselves."""

import gc
import os
import pickle
import signal
import time

import pytest
from click.testing import CliRunner

from octavo.cli import commands
from octavo.config.settings import Settings
from octavo.models import store
from octavo.models.entries import building, hold
from octavo.models.locate import locate

DAY_S = 24 * 3600


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "[my] model").mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "openvino_model.xml").write_text("<net/>")
    (folder / "openvino_model.bin").write_text("first")
    return folder


@pytest.fixture
def use(cache, model, monkeypatch):
    """Opens an entry as a server would, which then ends unless its `settings` are kept."""
    monkeypatch.setattr(store, "_build", lambda draft, *_: (draft / "w").write_bytes(b"0" * 2048))

    def open_entry(kind="cpu-auto", code="a", settings=None):
        settings = settings or Settings(model=str(model), cache_dir=cache)
        time.sleep(0.02)  # file times move in ticks
        return store.ensure_entry(settings, locate(str(model), None), kind, code, "")

    return open_entry


@pytest.fixture
def octavo(cache, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(commands.log, "error", lambda _, error: print(error))
    monkeypatch.setattr(commands, "configure_logging", lambda *_: None)

    def run(*arguments):
        environment = {"OCTAVO_CACHE_DIR": str(cache)}
        result = CliRunner().invoke(commands.cache, list(map(str, arguments)), env=environment)
        return result.exit_code, result.output

    return run


def age(entry, days):
    for path in entry, *entry.iterdir():
        os.utime(path, (time.time() - days * DAY_S,) * 2)


def test_an_edit_replaces_the_entry_of_that_kind_once_nothing_uses_it(use, model, cache):
    worker = Settings(model=str(model), cache_dir=cache)
    old, other_format = use(settings=worker), use("cpu-bf16")
    gateway = pickle.loads(pickle.dumps(worker))
    hold(*gateway.entries, gateway)
    del worker
    (model / "openvino_model.bin").write_text("later")
    new = use()
    assert (new != old, old.exists()) == (True, True)
    del gateway
    gc.collect()
    assert use() == new
    assert set(cache.glob("models/*/")) == {new, other_format}
    assert len(list(cache.glob("models/*.lock"))) == 2


def test_two_versions_of_octavo_share_a_cache_until_one_is_dropped(use):
    old, new = use(code="0.3"), use(code="0.4")
    assert (use(code="0.3"), use(code="0.4"), old.exists()) == (old, new, True)
    age(old, 2)
    use(code="0.4")
    assert not old.exists()


def test_prune_keeps_what_is_current_in_use_or_being_built(use, octavo, model, cache):
    server = Settings(model=str(model), cache_dir=cache)
    served, replaced, current = use(settings=server), use(code="b"), use(code="c")
    age(unused := use("cpu-bf16"), 40)
    released, killed, begun = (
        cache / "models" / f"m-cpu-{digit * 16}{end}"
        for digit, end in (("0", ""), ("1", ".partial"), ("2", ".partial"))
    )
    for folder in released, killed, begun, (notes := cache / "models/notes"), cache / "kernels/a":
        folder.mkdir(parents=True)
    for number, name in enumerate(["add-1.o", "add-2.o", "sum-1.o"]):
        (file := cache / "kernels/a" / name).touch()
        os.utime(file, (number, number))

    lines = [" ".join(line.split()) for line in octavo("list")[1].splitlines()]
    rows = [line for line in lines if line.startswith(f"{model} cpu-auto 2.")]
    assert [row[row.rindex(":") + 3 :] for row in rows] == [" in use", " replaced", ""]
    with building(begun):
        assert f"Removed {model} (cpu-auto): replaced" in octavo("prune")[1]
    assert set(cache.glob("models/*/")) == {served, current, unused, begun, notes}
    assert {file.name for file in cache.glob("kernels/a/*")} == {"add-2.o", "sum-1.o"}
    octavo("prune", "--unused-days=30")
    assert set(cache.glob("models/*/")) == {served, current, notes}
    model.rename(model.with_name("moved"))
    assert "its model is gone" in octavo("prune")[1]
    assert (served.exists(), replaced.exists(), current.exists()) == (True, False, False)


def test_remove_takes_any_spelling_and_spares_a_server(use, octavo, model, cache, monkeypatch):
    assert octavo("list")[0] == octavo("prune")[0] == 0  # with no cache yet
    server = Settings(model=str(model), cache_dir=cache)
    served, idle = use(settings=server), use("cpu-bf16")
    assert "has nothing for other" in octavo("remove", model, "other")[1]
    assert idle.exists()
    monkeypatch.chdir(model.parent)
    status, text = octavo("remove", f"./{model.name}/")
    assert (status, served.exists(), idle.exists()) == (1, True, False)
    assert "Kept what a running Octavo uses" in text
    del server
    assert octavo("remove", model)[0] == 0
    assert (list(cache.glob("models/*")), len(list(model.iterdir()))) == ([], 3)
