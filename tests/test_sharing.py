"""One copy of the weights for a node's workers."""

import gc
import os
from pathlib import Path

import psutil
import pytest
import torch
import transformers

from sparkinfer.backends import cpu, probe, sharing
from sparkinfer.backends.packed.layers.int8 import int8_works
from sparkinfer.backends.transformers import products
from sparkinfer.models.cache import Store
from sparkinfer.runner import loaded
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.generation import Generation
from tests import tiny
from tests.helpers import assert_same_labels, run, runner, unload_all
from tests.tiny import SENTENCES

GB = 10**9
WIDE = {"hidden_size": 128, "intermediate_size": 128}
BACKENDS = pytest.mark.parametrize("backend", ["torch", "transformers"])


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKINFER_LOCAL_DIR", str(tmp_path))
    monkeypatch.setattr(products, "_LEAST_WORK", 0)
    unload_all()
    gc.freeze()  # Closing a model collects garbage, which would otherwise take most of a test's time.
    yield Store.of_node()
    unload_all()
    gc.unfreeze()


def share(monkeypatch):
    unload_all()
    monkeypatch.setattr(sharing, "PRIVATE_SHARE", 0)


def private_matrices():
    """Every large matrix of this test that does not lie in a mapped file."""
    gc.collect()
    maps = Path("/proc/self/maps").read_text().splitlines()
    files = [line.split()[0] for line in maps if line.endswith(".safetensors")]
    spans = [range(*(int(end, 16) for end in span.split("-"))) for span in files]
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
    large = [x for x in tensors if x.ndim == 2 and x.numel() >= 128 * 128]
    return [x.shape for x in large if x.is_mkldnn or not any(x.data_ptr() in span for span in spans)]


@pytest.mark.parametrize(
    ("weights", "memory", "cores", "threads", "shared"),
    [
        (1.63, 24, 2, 1, True),  # bart-large-mnli
        (0.44, 24, 2, 1, False),  # BERT-base
        (2.0, 256, 32, 1, True),
        (2.0, 256, 32, 8, False),
        (0.09, 128, 32, 1, False),
        (0.09, 0.8, 1, 4, True),
    ],
)
def test_weights_are_shared_unless_private_copies_are_small(
    encoder, monkeypatch, weights, memory, cores, threads, shared
):
    model = runner(Classification, encoder("bert", "sequence", **WIDE)).task.model
    scale = (model.folder / "model.safetensors").stat().st_size / weights
    monkeypatch.setattr(sharing, "usable_memory", lambda: memory * scale)
    monkeypatch.setattr(sharing, "usable_cores", lambda: cores)
    assert sharing.should_share(model, threads) == shared


@pytest.mark.parametrize(
    ("files", "memory", "cores"),
    [
        ({}, None, 64),
        ({"memory.max": "max", "cpu.max": "max 100000"}, None, 64),
        ({"memory.max": GB, "cpu.max": "250000 100000"}, GB, 3),
        ({"memory/memory.limit_in_bytes": 2**63, "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1000}, None, 64),
        ({"memory/memory.limit_in_bytes": GB, "cpu/cpu.cfs_quota_us": 4000, "cpu/cpu.cfs_period_us": 1000}, GB, 4),
    ],
)
def test_a_containers_limits_count_in_place_of_the_nodes(tmp_path, monkeypatch, files, memory, cores):
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(sharing, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    assert (sharing.usable_memory(), sharing.usable_cores()) == (memory or psutil.virtual_memory().total, cores)


@pytest.mark.versions
@BACKENDS
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "fast"])
def test_shared_weights_give_the_same_answers_with_no_private_copy(encoder, monkeypatch, backend, precision):
    if precision == "fast":
        if not int8_works():
            pytest.skip("This processor has no VNNI.")
        monkeypatch.setattr(cpu, "has_bfloat16", bool)
        monkeypatch.setattr(cpu, "has_amx", bool)
        monkeypatch.setitem(probe.TOLERANCES, "int8", 0.5)
    model, options = encoder("bert", "sequence", **WIDE), {"backend": backend, "precision": precision}
    private = run(Classification, model, SENTENCES, options=options)
    assert private_matrices()
    share(monkeypatch)
    ours = runner(Classification, model, options)
    assert_same_labels(ours.run(SENTENCES).to_pylist(), private, 0.02)
    if precision == "fast":
        next(model for model in loaded._loaded.values() if model.precision == "int8").close_call_margin = 100
        ours.run(SENTENCES)
        assert {model.precision for model in loaded._loaded.values()} == {"int8", "float32"}
    assert not private_matrices()


@BACKENDS
def test_a_node_converts_weights_once_into_one_entry_of_its_store(encoder, monkeypatch, node, backend):
    share(monkeypatch)
    model, options = encoder("bert", "sequence", **WIDE), {"backend": backend, "precision": "bfloat16"}
    first = run(Classification, model, SENTENCES, options=options)
    (entry,) = node.entries()
    assert entry.size >= sum(file.stat().st_size for file in entry.path.rglob("*.safetensors")) > 0
    unload_all()
    monkeypatch.delattr(sharing, "save_file")
    assert run(Classification, model, SENTENCES, options=options) == first


@pytest.mark.versions
def test_a_generator_stored_in_bfloat16_is_widened_once_for_the_node(tmp_path_factory, monkeypatch):
    model = tiny.encoder(tmp_path_factory.mktemp("gpt2"), "gpt2", "causal", hidden_size=128)
    transformers.AutoModelForCausalLM.from_pretrained(model).bfloat16().save_pretrained(model)
    options = {"backend": "transformers", "max_new_tokens": 3}
    private = run(Generation, model, SENTENCES[:2], options=options)
    assert private_matrices()
    share(monkeypatch)
    assert run(Generation, model, SENTENCES[:2], options=options) == private
    assert not private_matrices()


def test_a_small_model_leaves_nothing_on_the_node(encoder, node):
    for backend in ("torch", "transformers"):
        options = {"backend": backend, "precision": "fast"}
        assert run(Classification, encoder("bert", "sequence", **WIDE), SENTENCES, options=options)
    assert not list(node.entries())


@BACKENDS
def test_a_full_disk_costs_memory_but_no_rows(encoder, monkeypatch, node, caplog, backend):
    def fail(_tensors, file, *_):
        Path(file).write_bytes(b"half")
        raise OSError("No space left on device")

    model, options = encoder("bert", "sequence", **WIDE), {"backend": backend, "precision": "bfloat16"}
    private = run(Classification, model, SENTENCES, options=options)
    share(monkeypatch)
    monkeypatch.setattr(sharing, "save_file", fail)
    assert_same_labels(run(Classification, model, SENTENCES, options=options), private, 0.02)
    assert caplog.text.count("Each worker keeps its own copy") == 1
    assert not list(node.entries())
