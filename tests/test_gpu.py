"""The torch and CTranslate2 backends on a real GPU, against themselves on the CPU at float32."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from sparkinfer.backends.packed import attention, network
from sparkinfer.runner import loaded
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.ner import Ner
from sparkinfer.tasks.translation import Translation
from tests import tiny
from tests.helpers import generate, run, runner

pytestmark = pytest.mark.gpu

TEXTS = [f"{a} {b[: i % 40]}" for i, (a, b) in enumerate((a, b) for a in tiny.SENTENCES for b in tiny.SENTENCES)]
TASKS = {
    "sequence": (Classification, {"top_k": 3}, lambda row: sorted(s["score"] for s in row["scores"])),
    "token": (Ner, {"aggregation": "none"}, lambda row: [e["score"] for e in row]),
    "embedding": (Embedding, {}, lambda row: row / np.linalg.norm(row)),
}


@pytest.fixture(autouse=True)
def _fresh():
    loaded.unload_all()


def backend():
    return next(reversed(loaded._loaded.values()))


def numbers(head, model, texts, options=None, gpu=0):
    task, arguments, read = TASKS[head]
    return [read(row) for row in run(task, model, texts, options=options, gpu=gpu, **arguments)]


def assert_close(ours, expected, tolerance):
    same_size = [(a, b) for a, b in zip(ours, expected, strict=True) if len(a) == len(b)]
    assert len(same_size) >= 0.97 * len(ours)  # A random tagger has near ties with the label "O".
    np.testing.assert_allclose(*(np.concatenate(side) for side in zip(*same_size, strict=True)), atol=tolerance)


@pytest.mark.parametrize("head", TASKS)
@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "electra"])
@pytest.mark.parametrize(("precision", "tolerance"), [("auto", 1e-2), ("float32", 1e-4)])
def test_encoders_agree_with_the_cpu(encoder, family, head, precision, tolerance):
    model = encoder(family, head)
    expected = numbers(head, model, TEXTS, gpu=None)
    assert_close(numbers(head, model, TEXTS, {"precision": precision}), expected, tolerance)
    assert backend().device.type == "cuda"
    assert backend().precision == {"auto": "float16"}.get(precision, precision)
    assert backend().name == ("transformers" if family == "electra" else "packed")


@pytest.mark.parametrize("head", TASKS)
@pytest.mark.parametrize("batch_size", [1, 3, 7])
@pytest.mark.parametrize("kernel", [attention.flash, attention.memory_efficient])
def test_small_batches_replay_graphs_with_either_kernel(encoder, monkeypatch, head, batch_size, kernel):
    model = encoder("bert", head)
    expected = numbers(head, model, TEXTS, gpu=None)
    monkeypatch.setattr(network, "choose_attention", lambda *_: kernel)
    assert_close(numbers(head, model, TEXTS, {"batch_size": batch_size}), expected, 1e-2)
    assert backend()._graphs._graphs


def test_starting_a_batch_does_not_wait_for_the_gpu(encoder):
    ours = runner(Embedding, encoder("bert", "embedding"), gpu=0)
    ours.run(TEXTS)
    batch = ours.task.encode([TEXTS * 4]).sequences
    backend().start(batch)()
    torch.cuda.set_sync_debug_mode("error")
    try:
        wait = backend().start(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(wait()).all()


def test_a_row_that_overflows_half_precision_is_redone(tmp_path):
    model = tiny.encoder(tmp_path, "bert", "sequence")
    weights = load_file(model / "model.safetensors")
    (token,) = runner(Classification, model).task.model.tokenizer.encode(["Z"]).ids
    weights["bert.embeddings.word_embeddings.weight"][token] *= 1e6
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    texts = [*tiny.SENTENCES[:2], "Z marks it."]
    assert_close(numbers("sequence", model, texts), numbers("sequence", model, texts, gpu=None), 1e-2)
    assert {"float16", "float32"} == {b.precision for b in loaded._loaded.values() if b.device.type == "cuda"}


def test_running_out_of_memory_shrinks_the_batch(encoder):
    model = encoder("bert", "sequence", intermediate_size=65536)
    texts = [f"{i} {text}" for i in range(8) for text in TEXTS]
    ours = runner(Classification, model, gpu=0)
    expected = ours.run(texts).field("score").to_numpy()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**29) / total)
    try:
        scores = ours.run(texts).field("score").to_numpy()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert ours.counters.memory_retries > 0
    np.testing.assert_allclose(scores, expected, atol=1e-2)


def test_eviction_frees_the_card(encoder):
    model = encoder("bert", "sequence", intermediate_size=65536)
    used = []
    for _ in range(4):
        numbers("sequence", model, TEXTS[:20], {"batch_size": 1})
        held = torch.cuda.memory_allocated()
        loaded.unload_all()
        used.append(torch.cuda.memory_allocated())
    assert used[-1] <= used[0] < held


@pytest.mark.parametrize("family", ["t5", "marian"])
@pytest.mark.parametrize("asked", ["auto", "torch"])
def test_translation_runs_on_the_gpu(translator, family, asked, caplog):
    model, texts = translator(family), tiny.SENTENCES[:5]
    settings = {"num_beams": 3, "early_stopping": True}
    expected = generate(model, ["en to de: " * (family == "t5") + text for text in texts], **settings)
    languages = {"source_lang": "en", "target_lang": "de"} if family == "t5" else {}
    ours = runner(Translation, model, {"backend": asked, **settings}, gpu=0, **languages)
    assert ours.run(texts).to_pylist() == expected
    if backend().name == "ctranslate2":
        assert backend()._model.device == "cuda"
    else:
        assert backend()._network.device.type == "cuda"
        assert caplog.text.count("Running the slower transformers model on cuda:0") == (asked == "auto")
