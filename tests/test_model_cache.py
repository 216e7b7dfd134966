"""What is served is what was built, from the model that the server started with."""

import os
import shutil

import numpy as np
import pytest

from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.models import store
from octavo.models.locate import locate
from octavo.models.standard_folder import open_standard_folder
from support import models
from support.executors import logits_of
from support.servers import flags_of, is_gone, wait_for

ON_CPU = {"weights": "bf16", "kv_cache_dtype": "bf16"}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 64
    path.unlink()  # an earlier executor may have it mapped
    path.write_bytes(content)
    return content


def largest(files):
    return max(files, key=os.path.getsize)


def another_model():
    (model := models.build("llama")).model.norm.weight.neg_()
    return model


def restart_worker(server):
    (worker := server.worker).kill()
    wait_for(lambda: is_gone(worker) and server.status() == 503)


@pytest.fixture
def folder(tiny, tmp_path):
    """Its entries in the cache start with its name."""
    return shutil.copytree(tiny(), tmp_path / f"copy{os.urandom(4).hex()}")


@pytest.mark.parametrize(
    "settings",
    [ON_CPU, pytest.param(models.FLOAT32_OPENVINO, marks=pytest.mark.slow)],
    ids=["cpu", "openvino"],
)
def test_damage_is_mended_and_a_new_worker_ignores_edits(
    settings, folder, backend_for, cache_dir, serve, caplog, monkeypatch
):
    before = logits_of(backend_for(folder, **settings).executor, models.TOKENS)
    entries = [path for path in cache_dir.glob(f"models/{folder.name}-*") if path.is_dir()]
    entries = [path for path in entries if "-openvino-check-" not in path.name]  # it has no files
    damaged = {path: flip_a_bit(path) for path in (largest(e.iterdir()) for e in entries)}
    assert len(damaged) > 1
    after = logits_of(backend_for(folder, **settings).executor, models.TOKENS)
    for path, content in damaged.items():
        assert path.read_bytes() != content
        assert f"{path} is damaged" in caplog.text
    assert np.array_equal(before, after)

    server = serve(*flags_of(settings), f"--draft-model={folder}", model=folder)
    reply = server.complete().json()["choices"]
    models.save(another_model(), folder)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    restart_worker(server)
    assert server.wait_ready().complete().json()["choices"] == reply
    assert server.http.get("/tokenizer_info").json()["chat_template"] == models.TEMPLATE

    flip_a_bit(largest(damaged))  # now nothing is left of the weights that it served
    server.worker.kill()
    assert server.process.wait(60) == 1
    assert "has changed since Octavo started" in server.log.splitlines()[-1]


def test_every_piece_of_every_file_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_PIECE_BYTES", 1 << 16)
    (path := tmp_path / "part/weights").parent.mkdir()
    path.write_bytes(content := os.urandom(5 << 15))
    (tmp_path / "empty").touch()
    store._seal(tmp_path)
    (tmp_path / ".DS_Store").touch()
    assert store._find_damage(tmp_path) is None
    first, second, rest = content[: 1 << 16], content[1 << 16 : 2 << 16], content[2 << 16 :]
    for other in second + first + rest, content[:-1] + bytes([content[-1] ^ 1]), content + b"\0":
        path.write_bytes(other)
        assert store._find_damage(tmp_path) == path


def test_other_weights_of_the_same_size_and_date_are_told_apart(folder):
    def identity():
        for path in folder.iterdir():
            os.utime(path, (1, 1))
        return locate(str(folder), None).identity()

    first = identity()
    assert identity() == first
    (tuned := models.build("llama")).model.layers[0].mlp.up_proj.weight.neg_()
    models.save(tuned, folder)
    assert identity() != first


def test_the_folder_for_vllm_ignores_edits_unless_they_are_to_the_weights(folder, backend_for):
    backend = backend_for(folder, load=False, backend="vllm")
    links = open_standard_folder(backend.settings, backend.model)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert open_standard_folder(backend.settings, backend.model) == links
    assert (links / "chat_template.jinja").read_text() == models.TEMPLATE
    models.save(another_model(), folder)
    with pytest.raises(OctavoError, match=r"model\.safetensors has changed"):
        open_standard_folder(backend.settings, backend.model)


def test_a_folder_that_changes_during_conversion_leaves_no_entry(folder, backend_for, monkeypatch):
    backend = backend_for(folder, load=False, **ON_CPU)
    monkeypatch.setattr(store, "_build", lambda *_: models.save(another_model(), folder))
    with pytest.raises(OctavoError, match="has changed since Octavo started"):
        backend.load()


NOISY_BUILDER = """
import logging, os, time, warnings
from octavo.diagnostics import logs

def build(folder, crashes):
    warnings.warn("noise"), logging.getLogger("library").warning("noise"), os.write(1, b"noise")
    logs._PROGRESS_LINE_S = 0.01
    with logs.progress("Converting", 2) as advance:
        advance()
        time.sleep(0.5)
    assert not crashes, "the cause"
"""


def test_what_libraries_print_is_shown_only_after_a_crash(
    folder, tmp_path, monkeypatch, capfd, caplog
):
    (tmp_path / "noisy.py").write_text(NOISY_BUILDER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    job = Settings(model="m", cache_dir=tmp_path), locate(str(folder), None), "any"
    store.ensure_entry(*job, 1, "noisy:build", False)
    shown = capfd.readouterr().err + caplog.text
    assert ("Converting: 1 of 2" in shown, "noise" in shown) == (True, False)
    with pytest.raises(OctavoError, match="failed as above"):
        store.ensure_entry(*job, 2, "noisy:build", True)
    assert "AssertionError: the cause" in caplog.text
