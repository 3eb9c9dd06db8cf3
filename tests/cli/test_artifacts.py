import os
import shutil
from unittest.mock import Mock

import onnx
import pytest
from filelock import FileLock

from sparkinfer import OptionError, export_onnx
from sparkinfer.engines import install
from sparkinfer.models import checkpoint, manifest
from sparkinfer.models.cache import Cache, Store
from sparkinfer.tasks.classification import Classification
from tests.files import files_in, write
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


def test_preparing_again_replaces_only_what_was_prepared(command, encoder, tmp_path, monkeypatch):
    first, second, folder = encoder("bert", "sequence"), encoder("distilbert", "sequence"), tmp_path / "portable"
    assert command("prepare", first, folder).status == 0
    users = write(folder, {"notes.md": "mine", "runs/1.log": "mine"})
    before = files_in(folder)
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "copy_sealed", Mock(side_effect=OSError("No space left on device")))
        assert "No space" in command("prepare", second, folder, "--overwrite").refusal
    assert files_in(folder) == before
    assert command("prepare", second, folder, "--overwrite").status == 0
    assert "distilbert" in (folder / "config.json").read_text() and manifest.is_whole(folder)
    assert users.items() <= files_in(folder).items()

    edited = write(folder, {"config.json": "{}"})
    assert "config.json has changed" in command("prepare", first, folder, "--overwrite").refusal
    assert edited.items() <= files_in(folder).items()


def test_an_export_replaces_no_other_kind_of_file(command, encoder, tmp_path):
    model, users = encoder("bert", "sequence"), write(tmp_path, {"thesis.docx": "mine", "mine.onnx": "mine"})
    assert "did not write it" in command("export", model, tmp_path / "thesis.docx", "--overwrite").refusal
    with pytest.raises(OptionError, match="did not write it"):
        export_onnx(model, tmp_path / "mine.onnx")
    assert files_in(tmp_path) == users
    for _ in range(2):
        export_onnx(model, tmp_path / "ours.onnx")
    assert files_in(tmp_path).keys() == {*users, "ours.onnx"}


def test_files_of_weights_go_with_their_export(encoder, tmp_path):
    small, out = export_onnx(encoder("bert", "sequence"), tmp_path / "small/m.onnx"), tmp_path / "out"
    (large := tmp_path / "large/m.onnx").parent.mkdir()
    onnx.save(onnx.load(small), large, save_as_external_data=True, location="weights")
    for _ in range(2):
        install(large, out / "a.onnx")
    before = files_in(out)
    with pytest.raises(OptionError, match="weights is in the way"):
        install(large, out / "b.onnx", replace_target=True)
    assert files_in(out) == before and before.keys() == {"a.onnx", "weights"}
    install(small, out / "a.onnx")
    assert files_in(out) == {"a.onnx": small.read_bytes()}


def test_an_engine_replaces_only_an_engine(tmp_path):
    write(tmp_path, {"made/m.trt": "ftrt new", "out/earlier": "ftrt old", "out/notes.trt": "mine"})
    install(tmp_path / "made/m.trt", tmp_path / "out/earlier")
    with pytest.raises(OptionError, match="did not write it"):
        install(tmp_path / "made/m.trt", tmp_path / "out/notes.trt")
    assert files_in(tmp_path / "out") == {"earlier": b"ftrt new", "notes.trt": b"mine"}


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


def test_pruning_removes_only_what_we_wrote(command, entries, tmp_path):
    root, (attempt,) = entries["old"].parent, entries["old"].iterdir()
    clone = [".git/HEAD", "docs/a.md", "docs.lock", "tmp_results/a", "runs/0123456789ab/a", "a-0123456789abcdef/a"]
    users = write(root, dict.fromkeys([*clone, f"old/{attempt.name}/notes.md", "new/notes.md"], "mine"))
    elsewhere = files_in(shutil.copytree(entries["new"], tmp_path / "elsewhere"))
    (root / "link-0123456789abcdef").symlink_to(tmp_path / "elsewhere")
    write(root, {"killed-0123456789abcdef/0123456789ab/weights": "half"})
    node = entries["copy"].parent
    write(node, {"downloads/models--a--b/blobs/c": "ours", "tmpab12_d34/weights": "ours", "notes/a": "mine"})

    for _ in range(2):
        assert command("cache", "prune", "--all").status == 0
    left = files_in(root)
    assert users.items() <= left.items() and files_in(tmp_path / "elsewhere") == elsewhere
    assert not [name for name in left if name.endswith("weights")]
    assert [path.name for path in node.iterdir() if path.is_dir()] == ["notes"]
    assert "docs" not in command("cache", "list").out
