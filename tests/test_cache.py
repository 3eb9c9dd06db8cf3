"""The cache on good and bad filesystems, and the Hub as a local mock."""

import errno
import fcntl
import json
import mmap
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.utils import _http as hub_utils
from pyspark import cloudpickle

from sparkinfer import ModelError, OptionError, classification_udf
from sparkinfer.models import checkpoint
from sparkinfer.models.cache import Cache, Entry, Store, stable_key
from sparkinfer.models.filesystem import as_path, is_networked, node_folder
from sparkinfer.runner import saving
from sparkinfer.spark.delivery import receive
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from tests import tiny
from tests.helpers import collected, run, runner
from tests.mock_hub import COMMIT, serving

TOKEN = "hf_verysecrettoken"
TEXTS = tiny.SENTENCES[:3]


@pytest.fixture
def model(encoder):
    return encoder("bert", "sequence")


@pytest.fixture
def mock_hub(model, monkeypatch, tmp_path):
    """Serves `model` as org/model. Set `.status` to make it fail."""

    monkeypatch.setattr("time.sleep", lambda _: None)  # Between the client's retries.
    monkeypatch.setenv("TRANSFORMERS_CACHE", str(tmp_path / "cache"))
    with serving(model, monkeypatch) as server:
        yield server


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """A folder with no symlinks, renames, locks or mmap, as DBFS may be."""
    folder = tmp_path / "mount"

    def restrict(module, name):
        original = getattr(module, name)

        def restricted(*arguments, **keywords):
            opened = [a if isinstance(a, int) else a.fileno() for a in arguments[:1] if not isinstance(a, str | Path)]
            paths = [*arguments[:2], *(os.path.realpath(f"/proc/self/fd/{fd}") for fd in opened)]
            if any(str(path).startswith(str(folder)) for path in paths):
                raise OSError(errno.ENOSYS, "Function not implemented")
            return original(*arguments, **keywords)

        monkeypatch.setattr(module, name, restricted)

    for module, name in [(os, "symlink"), (os, "rename"), (os, "replace"), (fcntl, "flock"), (mmap, "mmap")]:
        restrict(module, name)
    return folder


def test_eight_tasks_cause_one_download_and_the_token_stays_on_the_driver(spark, mock_hub, model, tmp_path, caplog):
    with caplog.at_level("DEBUG", "sparkinfer"):
        udf = classification_udf("org/model", token=TOKEN)
    asked = list(mock_hub.requests)
    frame = (
        spark.createDataFrame([(text,) for text in tiny.SENTENCES], "text string").repartition(8).select(udf("text"))
    )
    assert all(row["label"] for row in collected(frame))
    assert mock_hub.requests == asked
    assert [path for method, path, _ in asked if method == "GET"].count(
        f"/org/model/resolve/{COMMIT}/model.safetensors"
    ) == 1
    assert f"Bearer {TOKEN}" in {authorization for *_, authorization in asked}
    assert udf.model_info["revision"] == COMMIT

    saving.save(udf.job, tmp_path / "saved", always_weights=False)
    assert [file.name for file in (tmp_path / "saved").iterdir()] == ["job.json"]
    stored = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    said = [caplog.text, str(udf.model_info), frame._jdf.queryExecution().toString()]
    assert not any(TOKEN.encode() in data for data in [*stored, cloudpickle.dumps(udf.func), *map(str.encode, said)])
    assert saving.load(tmp_path / "saved").info() == udf.model_info


def test_a_warm_run_asks_nothing_when_pinned_or_offline(mock_hub, model, monkeypatch):
    expected = run(Classification, model, TEXTS)
    assert run(Classification, "org/model", TEXTS) == expected
    mock_hub.requests.clear()
    assert run(Classification, "org/model", TEXTS, options={"revision": COMMIT}) == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    if hasattr(hub_utils, "reset_sessions"):
        hub_utils.reset_sessions()  # Older clients read the setting once a session.
        monkeypatch.setattr(hub_utils, "_get_session_from_cache", hub_utils._get_session_from_cache.__wrapped__)
    assert run(Classification, "org/model", TEXTS) == expected
    assert not mock_hub.requests


def test_a_part_of_a_download_does_not_pass_for_the_model(mock_hub, model, tmp_path):
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download("org/model", name, cache_dir=tmp_path / "cache")
    mock_hub.status = 500
    with pytest.raises(ModelError, match="may lack the files that declare its pooling"):
        runner(Embedding, "org/model")
    without_hub = runner(Classification, "org/model")
    assert without_hub.run(TEXTS).to_pylist() == run(Classification, model, TEXTS)
    mock_hub.status = 200
    assert runner(Classification, "org/model").job.files != without_hub.job.files


@pytest.mark.parametrize("status", [429, 500])
def test_a_failing_hub_gives_a_clear_error_or_the_last_commit(mock_hub, mount, monkeypatch, tmp_path, status):
    options = {"token": TOKEN, "cache_dir": mount}
    monkeypatch.setenv("SPARKINFER_LOCAL_DIR", str(tmp_path / "first"))
    mock_hub.status = status
    with pytest.raises(ModelError, match=f"Cannot get 'org/model' from the Hugging Face Hub.*{status}") as raised:
        runner(Classification, "org/model", options)
    assert TOKEN not in str(raised.value)
    mock_hub.status = 200
    expected = run(Classification, "org/model", TEXTS, options=options)
    mock_hub.status = status
    monkeypatch.setenv("SPARKINFER_LOCAL_DIR", str(tmp_path / "second"))
    assert run(Classification, "org/model", TEXTS, options=options) == expected


def test_a_cache_on_a_mount_is_filled_by_plain_copies_and_loaded_from_the_node(model, mount, monkeypatch, tmp_path):
    expected = run(Classification, model, TEXTS)
    monkeypatch.setenv("TRANSFORMERS_CACHE", str(mount))
    ours = runner(Classification, shutil.copytree(model, mount / "model"))
    entry = ours.job.files["model"]
    assert entry.shared
    assert entry.path.is_relative_to(mount)
    assert ours.run(TEXTS).to_pylist() == expected
    monkeypatch.setenv("SPARKINFER_LOCAL_DIR", str(tmp_path / "another node"))
    assert receive(entry) == receive(entry)
    assert receive(entry).path.is_relative_to(tmp_path / "another node")

    weights = entry.path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    monkeypatch.setenv("SPARKINFER_LOCAL_DIR", str(tmp_path / "third node"))
    with pytest.raises(ModelError, match="is damaged"):
        receive(entry)
    assert run(Classification, mount / "model", TEXTS) == expected


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("dbfs:/a/b", "/dbfs/a/b"),
        ("dbfs:/Volumes/a", "/Volumes/a"),
        ("file:///a", "/a"),
        ("/dbfs/a", "/dbfs/a"),
    ],
)
def test_databricks_spellings_name_the_mounts(name, path):
    assert as_path(name) == Path(path)


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "unsealed"])
def test_a_damaged_entry_is_prepared_again(model, tmp_path, damage):
    options = {"cache_dir": tmp_path}
    first = runner(Classification, model, options).job.files["model"].path
    file = first / ("sparkinfer-manifest.json" if damage == "unsealed" else "model.safetensors")
    if damage in ("flip", "truncate"):
        file.write_bytes(file.read_bytes()[:-4] + b"oops" * (damage == "flip"))
    else:
        file.unlink()
    again = runner(Classification, model, options)
    assert again.job.files["model"].path != first
    assert again.run(TEXTS).to_pylist() == run(Classification, model, TEXTS)


def test_a_damaged_entry_goes_once_its_replacement_is_whole_and_a_users_file_stays(tmp_path):
    store = Store(tmp_path)
    first = store.get("key", lambda folder: (folder / "weights").write_text("whole"))
    (first / "weights").write_text("cut")
    (first / "notes.md").write_text("mine")
    with pytest.raises(ZeroDivisionError):
        store.get("key", lambda _: 1 / 0)
    assert (first / "weights").exists()
    second = store.get("key", lambda folder: (folder / "weights").write_text("whole"))
    assert list(tmp_path.rglob("weights")) == [second / "weights"] and (first / "notes.md").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="it writes Linux's table of mounts")
def test_the_innermost_and_latest_mount_tells_whether_a_folder_is_networked(tmp_path, monkeypatch):
    mounts = [
        ("/", "ext4"),
        (r"/team\040share", "nfs4"),
        (r"/team\040share/own", "xfs"),
        ("/a", "ext4"),
        ("/a", "cifs"),
    ]
    (tmp_path / "self").mkdir()
    (tmp_path / "self" / "mounts").write_text("".join(f"disk {point} {kind} rw 0 0\n" for point, kind in mounts))
    monkeypatch.setattr("psutil.PROCFS_PATH", str(tmp_path))
    expected = {"/team share/cache": True, "/team share/own/cache": False, "/team shared": False, "/a/b": True}
    assert {path: is_networked(Path(path)) for path in expected} == expected


def test_stable_keys_are_those_that_the_first_release_stored():
    assert stable_key("revision", "org/model", "main") == "revision-e64ad126a5315448"


def test_a_folder_whose_files_changed_is_prepared_again(tmp_path):
    before = run(Classification, tiny.encoder(tmp_path, "distilbert", "sequence"), TEXTS)
    tiny.encoder(tmp_path, "distilbert", "sequence", labels=["x", "y", "z"])
    assert not {row["label"] for row in before} & {row["label"] for row in run(Classification, tmp_path, TEXTS)}


def test_a_full_disk_leaves_nothing_behind(model, tmp_path, monkeypatch):
    def fill(network, target):
        (target / "model.safetensors").write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(checkpoint.loading, "save_network", fill)
    with pytest.raises(ModelError, match=r"is full\. Run `sparkinfer cache prune`"):
        runner(Classification, model, {"cache_dir": tmp_path})
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("shared", [False, True])
def test_concurrent_writers_write_once_a_node_and_all_get_a_whole_entry(tmp_path, mount, shared):
    cache, writes = Cache(mount if shared else tmp_path / "disk"), []

    def write(folder):
        writes.append((folder / "file").write_bytes(bytes(1 << 20)))

    with ThreadPoolExecutor(6) as pool:
        entries = list(pool.map(lambda _: cache.get(f"key{shared}", write), range(6)))
    assert len(writes) == 1
    assert {(entry.local() / "file").stat().st_size for entry in entries} == {1 << 20}
    assert cache.store.root.stat().st_mode & 0o077 == 0


def test_a_node_folder_that_others_can_write_to_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKINFER_LOCAL_DIR", str(tmp_path))
    node_folder().chmod(0o777)
    with pytest.raises(OptionError, match="Others can write"):
        Store.of_node()


def test_an_archive_cannot_write_outside_the_cache(tmp_path, monkeypatch):
    import zipfile

    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../../../escaped", "x")
    monkeypatch.setenv("SPARKINFER_LOCAL_DIR", str(tmp_path))
    monkeypatch.setattr("pyspark.SparkFiles.get", lambda _: tmp_path / "a.zip")
    folder = receive(Entry("a", tmp_path / "absent")).path
    assert list(tmp_path.rglob("escaped")) == [folder / "escaped"]


def test_pickled_weights_load_only_through_the_safe_loader(model, tmp_path):
    import torch
    from safetensors.torch import load_file

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(model / "model.safetensors")
    torch.save(weights, folder / "pytorch_model.bin")
    assert run(Classification, folder, TEXTS) == run(Classification, model, TEXTS)
    torch.save({**weights, "extra": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="Cannot load"):
        runner(Classification, folder)
    assert not (tmp_path / "ran").exists()


def test_remote_code_runs_only_when_asked_for(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "custom.py").write_text(f"""
import os, transformers
os.makedirs({str(tmp_path / "ran")!r}, exist_ok=True)
class Config(transformers.BertConfig):
    model_type = "custom"
class Network(transformers.BertForSequenceClassification):
    config_class = Config
""")
    classes = {"AutoConfig": "custom.Config", "AutoModelForSequenceClassification": "custom.Network"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "custom", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="trust_remote_code=True"):
        runner(Classification, folder)
    assert not (tmp_path / "ran").exists()
    ours = run(Classification, folder, TEXTS, options={"trust_remote_code": True}, on="transformers")
    assert [row["label"] for row in ours] == [row["label"] for row in run(Classification, model, TEXTS)]
