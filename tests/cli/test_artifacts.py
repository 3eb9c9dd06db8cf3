import os

import onnx
import pytest
from filelock import FileLock

from sparkinfer.models import checkpoint
from sparkinfer.models.cache import Cache, Store
from sparkinfer.tasks.classification import Classification
from tests.helpers import assert_same_labels, pipeline, run
from tests.tiny import SENTENCES


def test_a_prepared_folder_is_a_plain_model_that_needs_no_preparing(command, encoder, tmp_path, monkeypatch):
    model, folder = encoder("bert", "sequence"), tmp_path / "portable"
    assert command("prepare", model, folder).status == 0
    assert "--overwrite" in command("prepare", model, folder).refusal
    assert command("prepare", model, folder, "--overwrite", "--task", "classify").status == 0
    assert "holds, the model" in command("prepare", folder, folder, "--overwrite").refusal
    assert "not a prepared model" in command("prepare", model, tmp_path, "--overwrite").refusal
    monkeypatch.delattr(checkpoint, "write_prepared")
    ours = run(Classification, folder, SENTENCES, options={"cache_dir": tmp_path / "cache"})
    assert_same_labels(ours, pipeline("text-classification", folder)(SENTENCES))


def test_export_replaces_a_file_only_when_asked(command, encoder, tmp_path):
    model, file = encoder("bert", "sequence"), tmp_path / "model.onnx"
    file.write_text("kept")
    for verb in ("export", "build-engine"):
        assert "--overwrite" in command(verb, model, file).refusal
    assert "holds, the model" in command("build-engine", file, file, "--overwrite").refusal
    assert file.read_text() == "kept"
    assert command("export", model, file, "--overwrite").status == 0
    assert "input_ids" in [tensor.name for tensor in onnx.load(file).graph.input]
    assert "no ONNX file" in command("build-engine", tmp_path / "b.onnx", tmp_path / "b.engine").refusal


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_CACHE", str(tmp_path))
    monkeypatch.setenv("SPARKINFER_LOCAL_DIR", str(tmp_path / "node"))
    stores = {"old": Cache(None).store, "new": Cache(None).store, "copy": Store.of_node()}
    made = {
        key: store.get(key, lambda folder: (folder / "weights").write_bytes(bytes(10**6))).parent
        for key, store in stores.items()
    }
    made["hub"] = tmp_path / "models--org--name"
    made["hub"].mkdir()
    for key in ("old", "copy", "hub"):
        os.utime(made[key], (0, 0))
    return made


def test_pruning_goes_by_last_use_and_leaves_the_hubs_files(command, entries):
    assert sorted(line.split()[-1] for line in command("cache", "list").out.splitlines() if line[0] == " ") == [
        "copy",
        "new",
        "old",
    ]
    assert "Freed 2.0 MB in 2 entries. Kept 1.0 MB in 1 entry." in command("cache", "prune").out
    assert [key for key, path in entries.items() if path.exists()] == ["new", "hub"]
    command("cache", "prune", "--all")
    assert [key for key, path in entries.items() if path.exists()] == ["hub"]


def test_pruning_leaves_an_entry_that_is_being_written(command, entries):
    with FileLock(entries["old"].with_name("old.lock")):
        command("cache", "prune", "--all")
    assert [key for key, path in entries.items() if path.exists()] == ["old", "hub"]
