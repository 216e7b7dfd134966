"""Model folders as people really have them."""

import json
import shutil

import huggingface_hub
import pytest
from safetensors.torch import load_file, save_file

from octavo.diagnostics.errors import OctavoError
from octavo.models.source import METADATA_FILES, SHARD_INDEX, WHOLE_WEIGHTS, Source
from support import models
from support.executors import error_bound, logits_of
from support.models import FLOAT32_OPENVINO, TEMPLATE, TOKENS
from support.servers import flags_of

EXACT_CPU = {"backend": "cpu", "weights": "bf16", "kv_cache_dtype": "bf16"}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | changes))


def stale_index(folder):
    edit(folder / SHARD_INDEX, weight_map={"lm_head.weight": "model-00001-of-00002.safetensors"})


def stale_shards(folder):
    stale_index(folder)
    norm = load_file(folder / WHOLE_WEIGHTS)["model.norm.weight"]
    save_file({"model.norm.weight": -norm}, folder / "model-00001-of-00002.safetensors")


def shards_without_an_index(folder):
    tensors = list(load_file(folder / WHOLE_WEIGHTS).items())
    (folder / WHOLE_WEIGHTS).unlink()
    for n in range(2):
        save_file(dict(tensors[n::2]), folder / f"output-{n}.safetensors")
    save_file({"norm.weight": tensors[0][1]}, folder / "consolidated.safetensors")
    (folder / "._output-0.safetensors").write_text("macOS leaves these.")


def named_in_the_config(folder):
    (folder / "weights").mkdir()
    (folder / WHOLE_WEIGHTS).rename(folder / "weights/best.safetensors")
    edit(folder / "config.json", transformers_weights="weights/best.safetensors")


def saved_on_windows(folder):
    for path in *folder.glob("*.json"), folder / "chat_template.jinja":
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")


def loosely_typed(folder):
    edit(folder / "config.json", hidden_size=128.0, initializer_range=1, mlp_bias=None)


def spare_dangling_link(folder):
    (folder / "consolidated.safetensors").symlink_to("../blobs/gone")


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ([stale_index, spare_dangling_link], EXACT_CPU),
        ([stale_shards, saved_on_windows], EXACT_CPU),
        ([shards_without_an_index], EXACT_CPU),
        ([named_in_the_config, loosely_typed], EXACT_CPU),
        pytest.param(
            [shards_without_an_index, loosely_typed, saved_on_windows],
            FLOAT32_OPENVINO,
            id="openvino",
        ),
    ],
)
def test_each_layout_gives_the_same_model(changes, settings, folder, tiny, backend_for, open_model):
    for change in changes:
        change(folder)
    got = logits_of(backend_for(folder, **settings).executor, TOKENS)
    error = models.relative_error(got, models.expected_logits(tiny(), TOKENS))
    assert error < error_bound("bf16", "bf16")
    assert open_model(folder).description.chat_templates == {"default": TEMPLATE}


@pytest.mark.parametrize(
    ("change", "weights"),
    [
        (stale_shards, [WHOLE_WEIGHTS]),
        (named_in_the_config, ["weights/best.safetensors"]),
        (shards_without_an_index, ["output-0.safetensors", "output-1.safetensors"]),
    ],
)
def test_what_is_downloaded(change, weights, folder, tmp_path, monkeypatch):
    change(folder)
    wanted, unwanted = "additional_chat_templates/tool_use.jinja", "onnx/config.json"
    for name in wanted, unwanted:
        (folder / name).parent.mkdir()
        (folder / name).touch()

    def download(name, revision, tqdm_class, **patterns):
        names = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]
        for name in huggingface_hub.utils.filter_repo_objects(names, **patterns):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / name, snapshot / name)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    source = Source("a/model", snapshot := tmp_path / "snapshot", on_hub=True)
    source.fetch(METADATA_FILES)
    assert source.fetch_weights() == [snapshot / name for name in weights]
    assert (snapshot / wanted).exists()
    assert not (snapshot / unwanted).exists()


@pytest.mark.vllm
def test_vllm_gets_the_same_weights_and_tokenizer_or_none(folder, serve):
    stale_index(folder)
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")  # as R1-Distill
    edit(folder / "generation_config.json", top_k=40.0, eos_token_id=float(models.EOS))
    server = serve(*flags_of(models.ON_VLLM), model=folder)
    reply = server.complete(structured_outputs={"regex": "a é\n"})
    assert reply.json()["choices"][0]["text"] == "a é\n"
    models.save("llama2", folder)
    server.worker.kill()
    assert server.process.wait(60) == 1
    assert "has changed since Octavo started" in server.log.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (WHOLE_WEIGHTS, "link", "model.safetensors is a link to ../blobs/gone, which is not there"),
        ("tokenizer.json", "link", "tokenizer.json is a link to"),
        ("chat_template.jinja", "link", "chat_template.jinja is a link to"),
        ("config.json", "link", "config.json is a link to"),
        ("tokenizer.json", "cut", "tokenizer.json is damaged"),
        ("tokenizer_config.json", "cut", "tokenizer_config.json is damaged"),
        (WHOLE_WEIGHTS, "gone", "has no model.safetensors"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(name, damage, cause, folder, backend_for):
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage == "link":
        (folder / name).symlink_to("../blobs/gone")
    elif damage == "cut":
        (folder / name).write_bytes(content[:50])
    with pytest.raises(OctavoError, match=cause):
        backend_for(folder)


def test_two_unlisted_copies_of_the_weights_are_not_mixed(folder, backend_for):
    shutil.copy((folder / WHOLE_WEIGHTS).rename(folder / "a.safetensors"), folder / "b.safetensors")
    with pytest.raises(OctavoError, match=r"a\.safetensors and b\.safetensors both hold"):
        backend_for(folder)


def test_openvino_does_not_make_up_a_missing_shard(folder, backend_for):
    shards_without_an_index(folder)
    (folder / "output-1.safetensors").unlink()
    with pytest.raises(OctavoError, match="The checkpoint has no tensor"):
        backend_for(folder, **FLOAT32_OPENVINO)


def test_a_family_that_transformers_lacks_is_left_to_vllm(folder, backend_for):
    edit(folder / "config.json", model_type="brand_new")
    assert backend_for(folder, load=False, backend="vllm").model.description.context_tokens == 512
    with pytest.raises(OctavoError, match=r"does not know the model type 'brand_new'.*vllm"):
        backend_for(folder, load=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.json", TEMPLATE),
        ("processor_config.json", TEMPLATE),
        ("tokenizer_config.json", [{"name": "default", "template": TEMPLATE}]),
    ],
)
def test_the_template_is_found(name, content, folder, open_model):
    (folder / "chat_template.jinja").unlink()
    edit(folder / name, chat_template=content)
    assert open_model(folder).description.chat_templates == {"default": TEMPLATE}


def test_an_edit_to_a_named_template_is_seen(folder, open_model):
    (path := folder / "additional_chat_templates/tool_use.jinja").parent.mkdir()
    for text in "first", "and then another":
        path.write_text(text)
        templates = open_model(folder).description.chat_templates
        assert templates == {"default": TEMPLATE, "tool_use": text}


@pytest.mark.parametrize(
    ("text", "defaults", "ends", "warning"),
    [
        ('{"top_k": 40.0, "temperature": 1}', {"top_k": 40, "temperature": 1.0}, [], ""),
        ('{"top_k": "40", "top_p": "0.9", "min_p": null}', {"top_k": 40, "top_p": 0.9}, [], ""),
        ('{"eos_token_id": [[5.0, "6"], null, -1, 999]}', {}, [5, 6], ""),
        ('{"eos_token_id": "</s>", "top_k": -1}', {"top_k": -1}, [], "eos_token_id: '</s>'"),
        ('{"top_k": 0.5, "top_p": 95, "temperature": NaN, "min_p": [1]}', {}, [], "top_p: 95"),
        ('{"repetition_penalty": 0, "top_k": 1e99, "top_p": true}', {}, [], "penalty: 0"),
        ('{"top_k": 40,}', {}, [], "generation_config.json is damaged"),
    ],
)
def test_generation_config(text, defaults, ends, warning, folder, open_model, caplog):
    (folder / "generation_config.json").write_text(text)
    description = open_model(folder).description
    assert json.dumps(description.sampling_defaults, sort_keys=True) == json.dumps(
        defaults, sort_keys=True
    )  # which tells 40 from 40.0
    assert json.dumps(description.eos_token_ids) == json.dumps([*ends, models.EOS])
    assert warning in caplog.text if warning else "Ignoring" not in caplog.text
