"""The torch, CTranslate2 and ONNX backends on a GPU, against the CPU at float32.

Each test runs on a simulated GPU, and under `-m gpu` on a real one.
"""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from sparkinfer import DeviceError
from sparkinfer.backends.base import Request
from sparkinfer.backends.packed import cuda_graphs, network
from sparkinfer.backends.packed.layers import attention_kernels as attention
from sparkinfer.runner import loaded
from sparkinfer.sequences import Sequences
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.generation import Generation
from sparkinfer.tasks.ner import Ner
from sparkinfer.tasks.translation import Translation
from tests import simulated_cuda, tiny
from tests.helpers import generate, run, runner, unload_all
from tests.simulated_cuda import runtimes

TEXTS = [f"{a} {b[: i % 40]}" for i, (a, b) in enumerate((a, b) for a in tiny.SENTENCES for b in tiny.SENTENCES)]
REQUEST = Request(tiny.WINDOW)
TASKS = {
    "sequence": (Classification, {"top_k": 3}),
    "token": (Ner, {"aggregation": "none", "ignore_labels": []}),
    "embedding": (Embedding, {}),
}
OPERATORS = {
    "_flash_attention_forward": torch.ops.aten,
    "_efficient_attention_forward": torch.ops.aten,
    "_addmm_activation": torch,
    "segment_reduce": torch,
}


@pytest.fixture(autouse=True, params=["simulated", pytest.param("hardware", marks=pytest.mark.gpu)])
def simulated(request):
    """The simulated machine. None on hardware."""
    if request.param == "simulated":
        with simulated_cuda.installed() as machine:
            yield machine
    else:
        unload_all()
        yield None
        unload_all()


def backend():
    return next(reversed(loaded._loaded.values()))


def answers(head, model, texts, options=None, gpu=0):
    task, arguments = TASKS[head]
    return run(task, model, texts, options=options, gpu=gpu, **arguments)


def assert_agrees(head, model, options=None, texts=TEXTS, tolerance=1e-2):
    expected = answers(head, model, texts, gpu=None)
    assert_close(head, answers(head, model, texts, options), expected, tolerance)


def assert_close(head, ours, expected, tolerance):
    close = {"abs": tolerance, "rel": 0}
    if head == "embedding":
        ours, expected = (np.array(side) / np.linalg.norm(side, axis=1, keepdims=True) for side in (ours, expected))
        np.testing.assert_allclose(ours, expected, atol=tolerance, rtol=0)
    elif head == "sequence":
        for row, reference in zip(ours, expected, strict=True):
            scores, wanted = ({s["label"]: s["score"] for s in side["scores"]} for side in (row, reference))
            assert scores == pytest.approx(wanted, **close)
            # Another label may win only in a tie.
            assert [row["score"], wanted[row["label"]]] == pytest.approx([reference["score"]] * 2, **close)
    else:
        spans = [[[(e["start"], e["end"]) for e in row] for row in side] for side in (ours, expected)]
        assert spans[0] == spans[1]
        ours, expected = ([entity for row in side for entity in row] for side in (ours, expected))
        assert [e["score"] for e in ours] == pytest.approx([e["score"] for e in expected], **close)
        changed = [b for a, b in zip(ours, expected, strict=True) if a["entity_group"] != b["entity_group"]]
        # A random tagger has ties: fewer at a smaller tolerance, and none where a label has most of the probability.
        assert len(changed) <= tolerance / 2 * len(ours)
        assert all(entity["score"] <= 0.5 + tolerance for entity in changed)


def require_flash_attention():
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("flash attention needs Ampere or later")


@pytest.mark.parametrize("head", TASKS)
@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "ernie"])
@pytest.mark.parametrize(("precision", "tolerance"), [("auto", 1e-2), ("float32", 1e-4)])
def test_encoders_agree_with_the_cpu(encoder, family, head, precision, tolerance, caplog):
    assert_agrees(head, encoder(family, head), {"precision": precision}, tolerance=tolerance)
    assert backend().device.type == "cuda"
    assert backend().precision == {"auto": "float16"}.get(precision, precision)
    assert backend().backend == ("transformers" if family == "ernie" else "packed")
    assert "in a trial" not in caplog.text


@pytest.mark.parametrize(
    ("family", "head", "replays"),
    [
        ("mpnet", "embedding", False),
        ("deberta-v2", "sequence", False),
        ("modernbert", "embedding", True),
        ("bart", "sequence", True),
        ("llama", "sequence", True),
    ],
)
def test_causal_local_and_biased_attention_agree_with_the_cpu(encoder, caplog, family, head, replays):
    require_flash_attention()
    assert_agrees(head, encoder(family, head), {"batch_size": 3}, TEXTS[::4])
    assert (backend().backend, backend().precision) == ("packed", "float16")
    assert bool(backend()._graphs and backend()._graphs._graphs) == replays
    assert "in a trial" not in caplog.text


@pytest.mark.parametrize("head", TASKS)
@pytest.mark.parametrize("swapped", ["outputs", "sequences"])
def test_the_comparison_fails_when_two_labels_or_two_rows_are_swapped(encoder, monkeypatch, head, swapped):
    model, call = encoder("bert", head), network.Network.__call__
    expected = answers(head, model, TEXTS, gpu=None)

    def swapping(*arguments):
        outputs = call(*arguments)
        side = outputs.T if swapped == "outputs" else outputs
        side[[1, 2]] = side[[2, 1]]
        return outputs

    monkeypatch.setattr(network.Network, "__call__", swapping)
    ours = answers(head, model, TEXTS)
    with pytest.raises(AssertionError):
        assert_close(head, ours, expected, 1e-2)


@pytest.mark.parametrize("head", TASKS)
@pytest.mark.parametrize("batch_size", [1, 3, 7])
@pytest.mark.parametrize("kernel", [attention.flash, attention.memory_efficient])
def test_small_batches_replay_graphs_with_either_kernel(encoder, monkeypatch, head, batch_size, kernel):
    if kernel is attention.flash:
        require_flash_attention()
    monkeypatch.setattr(attention, "fastest", kernel)
    assert_agrees(head, encoder("bert", head), {"batch_size": batch_size}, TEXTS[:: 3 if batch_size == 1 else 1])
    assert set(backend()._network.kernels.values()) == {kernel}
    assert backend()._graphs._graphs


@pytest.mark.parametrize("head", TASKS)
def test_a_graph_gives_the_answers_of_a_plain_run_for_any_lengths(encoder, head):
    answers(head, encoder("bert", head), TEXTS[:1], gpu=None)
    reference = backend()
    answers(head, encoder("bert", head), TEXTS[:1], {"precision": "float32"})
    ours, random = backend(), np.random.default_rng(0)

    @settings(max_examples=12)
    @given(st.lists(st.integers(1, tiny.WINDOW), min_size=1, max_size=9))
    @example([31])
    @example([32])
    @example([1] * 33)
    def check(lengths):
        lengths = np.sort(lengths)[::-1]
        batches = [Sequences(random.integers(4, 100, lengths.sum(), np.int32), lengths) for _ in range(5)]
        # All are started first, as the runner does, so each replay overwrites the outputs of the last.
        for batch, wait in [(batch, ours.start(batch, REQUEST)) for batch in batches]:
            np.testing.assert_allclose(wait(), reference.start(batch, REQUEST)(), atol=1e-4)

    check()
    assert {(32, 1), (64, 1), (64, 64)} <= set(ours._graphs._graphs)


def test_graphs_are_few_and_only_for_small_shapes_that_recur(encoder, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MOST_GRAPHS", 2)
    answers("sequence", encoder("bert", "sequence"), TEXTS[:20])
    for rows, times in [(64, 4), (1, 2), (2, 3), (3, 3), (5, 3)]:
        for _ in range(times):
            backend().start(Sequences.of([[5] * 64] * rows), REQUEST)()
    assert list(backend()._graphs._graphs) == [(256, 2), (256, 4)]


@pytest.mark.parametrize("fault", ["memory", "wait"])
def test_a_failed_capture_leaves_the_job_and_the_gpu_working(encoder, monkeypatch, caplog, simulated, fault):
    if fault == "wait" and not simulated:
        pytest.skip("some versions of torch would then fail every later capture of this run")
    model, call, captures = encoder("bert", "sequence"), network.Network.__call__, []

    def failing_in_the_second_capture(*arguments):
        outputs = call(*arguments)
        if torch.cuda.is_current_stream_capturing():
            captures.append(1)
            if len(captures) > 1 and fault == "memory":
                raise torch.OutOfMemoryError("CUDA out of memory.")
            if len(captures) > 1:
                outputs.cpu()
        return outputs

    monkeypatch.setattr(network.Network, "__call__", failing_in_the_second_capture)
    assert_agrees("sequence", model, {"batch_size": 1}, TEXTS[::5])
    assert (len(captures), len(backend()._graphs._graphs)) == (2, 1)
    assert caplog.text.count("capturing a CUDA graph raised") == 1
    assert not simulated or simulated.stream is None
    assert torch.rand(1, device="cuda").item() < 1
    backend().release_memory()
    unload_all()
    assert_agrees("sequence", model, {"batch_size": 1}, TEXTS[:9])


def break_operator(monkeypatch, name, fault):
    real = getattr(OPERATORS[name], name)
    changes = {"scaled": lambda x: x * 1.05, "nan": lambda x: x * torch.nan, "reshaped": lambda x: x[..., :1]}

    def broken(*arguments, **keywords):
        if fault == "raises":
            raise RuntimeError("no kernel image is available")
        with mock.patch.object(OPERATORS[name], name, real):  # torch looks the operator up again by its name.
            result = real(*arguments, **keywords)
        return changes[fault](result) if torch.is_tensor(result) else (changes[fault](result[0]), *result[1:])

    monkeypatch.setattr(OPERATORS[name], name, None if fault == "missing" else broken)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("fault", ["missing", "raises", "scaled", "nan", "reshaped"])
def test_a_private_operator_that_fails_its_trial_is_replaced_and_named(encoder, monkeypatch, caplog, name, fault):
    require_flash_attention()
    break_operator(monkeypatch, name, fault)
    assert_agrees("embedding", encoder("bert", "embedding"), {"batch_size": 3}, TEXTS[::4])
    (warning,) = [message for message in caplog.messages if "in a trial" in message and "cuda:0" in message]
    assert name in warning
    assert ("it raised" if fault in ("missing", "raises") else "a wrong answer") in warning
    assert backend()._graphs._graphs


@pytest.mark.parametrize("head", TASKS)
def test_public_operators_alone_give_the_answers(encoder, monkeypatch, head):
    model = encoder("bert", head)
    expected = answers(head, model, TEXTS, gpu=None)
    for name in OPERATORS:
        break_operator(monkeypatch, name, "missing")
    assert_close(head, answers(head, model, TEXTS, {"batch_size": 7}), expected, 1e-2)
    assert set(backend()._network.kernels.values()) == {attention.by_length}


def test_starting_a_batch_does_not_wait_for_the_gpu(encoder):
    ours = runner(Embedding, encoder("bert", "embedding"), gpu=0)
    ours.run(TEXTS[:1])
    for texts, runs in [(TEXTS * 2, 1), (TEXTS[:1], 3)]:  # Without a graph, and with one.
        batch = ours.task.encode([texts]).sequences
        *_, expected = (backend().start(batch, REQUEST)() for _ in range(runs))
        torch.cuda.set_sync_debug_mode("error")
        try:
            wait = backend().start(batch, REQUEST)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        np.testing.assert_allclose(wait(), expected, atol=1e-3, equal_nan=False)


def test_a_row_that_overflows_half_precision_is_redone(tmp_path):
    model = tiny.encoder(tmp_path, "bert", "sequence")
    weights = load_file(model / "model.safetensors")
    (token,) = runner(Classification, model).task.model.tokenizer.encode(["Z"]).ids
    weights["bert.embeddings.word_embeddings.weight"][token] *= 1e6
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert_agrees("sequence", model, texts=[*tiny.SENTENCES[:2], "Z marks it."])
    assert {"float16", "float32"} == {b.precision for b in loaded._loaded.values() if b.device.type == "cuda"}


@pytest.fixture
def inner_width(simulated):
    """On hardware, wide enough to stand out from the allocator's blocks and cuBLAS's workspace."""
    return 512 if simulated else 65536


def test_running_out_of_memory_shrinks_the_batch(encoder, inner_width):
    model = encoder("bert", "sequence", intermediate_size=inner_width)
    texts = [f"{i} {text}" for i in range(2) for text in TEXTS]
    ours = runner(Classification, model, gpu=0, top_k=3)
    expected = ours.run(texts).to_pylist()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**13 * inner_width) / total)
    try:
        rows = ours.run(texts).to_pylist()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert ours.counters.memory_retries > 0
    assert_close("sequence", rows, expected, 1e-2)


def test_eviction_frees_the_gpu(encoder, inner_width):
    model = encoder("bert", "sequence", intermediate_size=inner_width)
    used = []
    for _ in range(3):
        answers("sequence", model, TEXTS[:20], {"batch_size": 1})
        held = torch.cuda.memory_allocated()
        unload_all()
        used.append(torch.cuda.memory_allocated())
    assert used[-1] <= used[0] < held


def assert_translates(translator, family, asked):
    model, texts = translator(family), tiny.SENTENCES[:3]
    options = {"num_beams": 3, "early_stopping": True}
    expected = generate(model, ["en to de: " * (family == "t5") + text for text in texts], **options)
    languages = {"source_lang": "en", "target_lang": "de"} if family == "t5" else {}
    ours = runner(Translation, model, {"backend": asked, **options}, gpu=0, **languages)
    assert ours.run(texts).to_pylist() == expected


@pytest.mark.parametrize(("family", "asked"), [("t5", "ctranslate2"), ("marian", "auto")])
def test_ctranslate2_translates_on_the_gpu(translator, monkeypatch, simulated, family, asked):
    pytest.importorskip("ctranslate2")
    if simulated:
        runtimes.give_ctranslate2_a_gpu(monkeypatch)
    try:
        assert_translates(translator, family, "ctranslate2" if not simulated else asked)
    except DeviceError as error:
        if simulated or "cuBLAS 12" not in str(error):
            raise
        pytest.skip(str(error))
    assert (backend()._model.device, backend()._model.device_index) == ("cuda", [0])


@pytest.mark.parametrize(
    ("family", "asked", "taken"),
    [("t5", "torch", "packed"), ("marian", "auto", "packed"), ("t5", "transformers", "transformers")],
)
def test_torch_translates_on_the_gpu_if_asked_or_without_cublas(translator, monkeypatch, caplog, family, asked, taken):
    if asked == "auto":
        pytest.importorskip("ctranslate2")
    runtimes.set_cublas(monkeypatch, present=False)
    assert_translates(translator, family, asked)
    assert (backend().backend, backend()._network.device.type) == (taken, "cuda")
    assert caplog.text.count("Running the packed backend on cuda:0 instead") == (asked == "auto")


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", ["t5", "llama"])
def test_the_decoder_replays_graphs_and_gives_its_cache_back(translator, encoder, monkeypatch, family, beams):
    model = translator(family) if family == "t5" else encoder(family, "causal")
    options = {"num_beams": beams, "max_new_tokens": 14, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}
    expected = run(Generation, model, TEXTS[:7], options=options | {"backend": "transformers"})
    ours, replays, replay = runner(Generation, model, options, gpu=0), [], cuda_graphs.CudaGraphs.run
    ours.run([max(TEXTS[:7], key=len)])
    before = torch.cuda.memory_allocated()

    def counting(*arguments):
        outputs = replay(*arguments)
        replays.append(outputs is not None)
        return outputs

    monkeypatch.setattr(cuda_graphs.CudaGraphs, "run", counting)
    assert ours.run(TEXTS[:7]).to_pylist() == expected
    assert backend().backend == "packed" and any(replays)
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize(
    ("sampling", "arguments"),
    [
        (False, {"choices": ["The shop", "The", "Good"]}),
        (False, {"schema": {"properties": {"a": {"enum": [1, 22]}, "b": {"type": "boolean"}}, "required": ["a", "b"]}}),
        (True, {"seed": 1, "stop": "e"}),
    ],
)
def test_the_decoder_scores_choices_follows_a_schema_and_draws_as_on_the_cpu(encoder, sampling, arguments):
    model, options = encoder("llama", "causal"), {"max_new_tokens": 24, "do_sample": sampling}
    expected = run(Generation, model, TEXTS[:4], options=options, **arguments)
    ours = run(Generation, model, TEXTS[:4], options=options, gpu=0, **arguments)
    assert (backend().backend, backend().device.type) == ("packed", "cuda")
    assert ours == [row if sampling else pytest.approx(row, abs=1e-4) for row in expected]


@pytest.mark.parametrize(("stored", "asked"), [("bfloat16", "auto"), ("float16", "auto"), ("float32", "fast")])
def test_the_decoder_keeps_a_checkpoints_half_precision(encoder, tmp_path, stored, asked):
    require_flash_attention()
    network = tiny.HEADS["causal"].from_pretrained(shutil.copytree(encoder("llama", "causal"), tmp_path / "model"))
    network.to(getattr(torch, stored)).save_pretrained(tmp_path / "model")
    options = {"max_new_tokens": 1, "backend": "packed"}
    expected = run(Generation, tmp_path / "model", TEXTS[:20], options=options | {"backend": "transformers"})
    ours = run(Generation, tmp_path / "model", TEXTS[:20], options=options | {"precision": asked}, gpu=0)
    assert backend().precision == ("float16" if stored == "float16" else "bfloat16")
    assert sum(a == b for a, b in zip(ours, expected, strict=True)) >= 17


def test_onnx_runtime_agrees_with_the_cpu(encoder, monkeypatch, simulated):
    if simulated:
        runtimes.give_onnxruntime_a_gpu(monkeypatch)
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    assert_agrees("sequence", encoder("bert", "sequence"), {"backend": "onnx"}, tolerance=1e-4)
    provider = backend()._graph._session.get_provider_options()["CUDAExecutionProvider"]
    assert (provider["device_id"], provider["use_tf32"]) == ("0", "0")
