"""Batches, repeats, and recovery from faults."""

import traceback
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparkinfer import DeviceError, ModelError, RowError
from sparkinfer.backends.packed.encoder import PackedEncoder
from sparkinfer.runner import inputs, loaded
from sparkinfer.runner.batching import batches, chunks
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.ner import Ner
from sparkinfer.tasks.translation import Translation
from tests.helpers import assert_same_labels, runner, unload_all
from tests.tiny import SENTENCES

TEXTS = [f"{text} {i}" for i in range(5) for text in SENTENCES]
ODD = [
    "\x00a\x01",
    "👩‍👩‍👧 é\u0301",
    "\u202eשלום abc",
    "[SEP] </s> <pad> [CLS]",
    "\ufffd\U000e0001",
    "x" * 5000,
    "\u0301",
]


@pytest.fixture(autouse=True)
def _fresh():
    yield
    unload_all()


@pytest.fixture
def classifier(encoder):
    return lambda **options: runner(Classification, encoder("bert", "sequence"), options)


def break_backend(monkeypatch, fault):
    """`fault` sees each batch first, and may raise."""
    start = PackedEncoder.start
    monkeypatch.setattr(
        PackedEncoder, "start", lambda self, batch, request: fault(batch) or start(self, batch, request)
    )


def poison(monkeypatch, ours, error):
    """Batches fail when they hold the token "Zeb", which is in one of the sentences."""
    (token,) = ours.task.model.tokenizer.encode(["Zeb"]).ids

    def fault(batch):
        if token in batch.ids:
            raise error

    break_backend(monkeypatch, fault)
    return [token in ours.task.model.tokenizer.encode([text]).ids for text in TEXTS]


@given(st.lists(st.integers(1, 50)), st.integers(1, 120), st.none() | st.integers(1, 9), st.booleans())
def test_batches_hold_each_sequence_once_and_are_full_within_the_budget(lengths, max_tokens, max_rows, pads):
    lengths = np.array(lengths, int)
    found = list(batches(lengths, max_tokens, max_rows, pads))
    order = [i for batch in found for i in batch]
    assert sorted(order) == list(range(len(lengths)))
    assert list(lengths[order]) == sorted(lengths, reverse=True)

    def fits(batch):
        cost = lengths[batch].max() * len(batch) if pads else lengths[batch].sum()
        return cost <= max_tokens and len(batch) <= (max_rows or len(batch))

    assert all(len(batch) == 1 or fits(batch) for batch in found)
    assert not any(fits([*batch, following[0]]) for batch, following in pairwise(found))


@given(st.lists(st.integers(0, 30)), st.integers(1, 50))
def test_chunks_cover_the_rows_and_pass_the_limit_by_one_row_at_most(sizes, limit):
    found = [sizes[chunk] for chunk in chunks(sizes, limit)]
    assert [size for chunk in found for size in chunk] == sizes
    assert all(chunk and sum(chunk[:-1]) < limit for chunk in found)


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_results_do_not_depend_on_order_batch_size_or_partitioning(classifier, backend):
    pool = [*SENTENCES, " ".join(SENTENCES), *ODD[:4]]
    alone = {text: classifier(backend=backend).run([text]).to_pylist()[0] for text in pool}
    by_size = {size: classifier(backend=backend, batch_size=size) for size in (None, 1, 3)}

    @given(st.lists(st.lists(st.sampled_from(pool), max_size=20), max_size=3), st.sampled_from(list(by_size)))
    def check(partitions, size):
        for texts in partitions:
            assert_same_labels(by_size[size].run(texts).to_pylist(), [alone[text] for text in texts], 1e-5)

    check()


def test_repeated_texts_are_computed_once_and_batch_size_caps_the_rows(classifier, monkeypatch):
    sizes = []
    break_backend(monkeypatch, lambda batch: sizes.append(len(batch)))
    assert len(classifier(batch_size=2).run([*SENTENCES[:3] * 50, None, ""])) == 152
    assert sizes == [2, 1]


def test_long_documents_are_not_all_held_as_tokens(classifier, monkeypatch):
    ours, seen = classifier(long_text="truncate"), []
    encode = ours.task.encode
    monkeypatch.setattr(ours.task, "encode", lambda columns: seen.append(len(columns[0])) or encode(columns))
    ours.run([f"{i} " + "the shop " * 5000 for i in range(30)])
    assert sum(seen) == 30
    assert max(seen) <= 6


def test_the_task_sets_the_threads(encoder):
    from sparkinfer.backends.base import Placement
    from sparkinfer.runner.runner import Runner

    for threads in (2, 1):
        Runner(runner(Embedding, encoder("bert", "embedding")).job, Placement(threads=threads)).run(["a"])
        assert torch.get_num_threads() == threads


@pytest.mark.parametrize("on_error", ["null", "report"])
def test_a_failing_row_costs_only_itself(classifier, monkeypatch, caplog, on_error):
    clean, ours = classifier().run(TEXTS * 2).to_pylist(), classifier(on_error=on_error)
    bad = poison(monkeypatch, ours, IndexError("boom")) * 2
    results = ours.run(TEXTS * 2).to_pylist()
    if on_error == "report":
        assert [row["error"] for row in results] == ["The model raised IndexError('boom')." if b else None for b in bad]
        results = [row["result"] for row in results]
    assert [row["label"] is None for row in results] == bad
    assert_same_labels(*([row for row, b in zip(side, bad, strict=True) if not b] for side in (results, clean)), 1e-5)
    assert ours.counters.failures == sum(bad) > 0
    assert caplog.text.count("Some rows failed") == 1


def test_a_failing_window_fails_its_row_under_a_token_head(encoder, monkeypatch):
    ours = runner(Ner, encoder("bert", "token"), {"on_error": "null", "max_length": 12})
    bad = poison(monkeypatch, ours, IndexError())
    assert [row is None for row in ours.run(TEXTS).to_pylist()] == bad


@pytest.mark.parametrize("stage", ["encode", "decode"])
def test_another_librarys_error_does_not_quote_the_text(encoder, monkeypatch, stage):
    ours = runner(Ner, encoder("bert", "token"))
    original = getattr(ours.task, stage)

    def failing(first, *rest):
        for text in first[0] if stage == "encode" else first.state.texts:
            if "Zebras" in text:
                raise KeyError(text)
        return original(first, *rest)

    monkeypatch.setattr(ours.task, stage, failing)
    with pytest.raises(RowError, match=r"The text raised KeyError\. To find the row") as raised:
        ours.run(TEXTS)
    assert "Zebras" not in "".join(traceback.format_exception(raised.value, limit=0))


@pytest.mark.parametrize("error", [RuntimeError("CUDA error: device lost"), DeviceError("lost"), MemoryError()])
def test_a_fault_that_is_not_a_rows_always_fails_the_task(classifier, monkeypatch, error):
    def fault(batch):
        raise error

    break_backend(monkeypatch, fault)
    with pytest.raises(type(error)):
        classifier(on_error="null").run(TEXTS)


def test_a_model_that_gives_only_nan_fails_the_task(classifier, monkeypatch):
    monkeypatch.setattr(PackedEncoder, "start", lambda _, batch, __: lambda: np.full((len(batch), 3), np.nan, "f"))
    with pytest.raises(ModelError, match="even for a known-good row"):
        classifier(on_error="null").run(TEXTS)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("CUDA failed with error out of memory"),
        RuntimeError("Failed to allocate memory for requested buffer"),
    ],
)
def test_out_of_memory_shrinks_the_batch_for_good(classifier, monkeypatch, error):
    clean, ours = classifier().run(TEXTS).to_pylist(), classifier(on_error="report")

    def fault(batch):
        if len(batch.ids) > 60:
            raise error

    break_backend(monkeypatch, fault)
    *results, long = ours.run([*TEXTS, " ".join(SENTENCES)]).to_pylist()
    assert_same_labels([row["result"] for row in results], clean, 1e-5)
    assert "64 tokens does not fit in memory" in long["error"]
    retries = ours.counters.memory_retries
    ours.run(TEXTS)
    assert ours.counters.memory_retries == retries > 0


def test_a_row_that_overflows_half_precision_is_redone_in_float32(classifier, monkeypatch):
    clean, start = classifier().run(TEXTS).to_pylist(), PackedEncoder.start

    def overflowing(self, batch, request):
        outputs = start(self, batch, request)()
        outputs[(batch.lengths > 20) & (self.precision == "float16")] = np.inf
        return lambda: outputs

    monkeypatch.setattr(PackedEncoder, "start", overflowing)
    ours = classifier(precision="float16")
    assert_same_labels(ours.run(TEXTS).to_pylist(), clean, 1e-2)
    assert ours.counters.model_loads == 2


def test_a_row_over_the_limit_is_refused_before_it_is_tokenized(classifier):
    ours = classifier(on_error="report")
    large, small = ours.run(["a" * (inputs.MOST_CHARACTERS + 1), "Good."]).to_pylist()
    assert large["error"] == "The row has 10,000,001 characters, and the limit is 10,000,000."
    assert small["result"]["label"]
    assert ours.counters.tokens < 10


def test_odd_text_gives_a_result(encoder, translator):
    for task, model in [
        (Classification, encoder("roberta", "sequence")),
        (Embedding, encoder("bert", "embedding")),
        (Ner, encoder("xlm-roberta", "token")),
        (Translation, translator("marian")),
    ]:
        results = runner(task, model, {"on_error": "report"}).run([*ODD, "lone \ud800"]).to_pylist()
        assert [row["error"] is None for row in results] == [True] * len(ODD) + [False]


def test_a_worker_holds_a_bounded_number_of_models_and_frees_the_gpu_it_left():
    class Held:
        closed = False

        def close(self):
            self.closed = True

    held = [loaded.get_or_load(name, None, Held) for name in "abacde"]
    assert held[0] is held[2]
    assert [model.closed for model in held] == [True, True, True, False, False, False]
    on_first_gpu = loaded.get_or_load("f", 0, Held)
    loaded.get_or_load("f", 1, Held)
    assert on_first_gpu.closed
