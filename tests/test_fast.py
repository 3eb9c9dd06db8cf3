"""precision="fast" on a CPU: which arithmetic it takes, and what it keeps."""

from itertools import product

import numpy as np
import pytest
import torch
from torch.nn.functional import gelu, scaled_dot_product_attention

from sparkinfer.backends import cpu, probe
from sparkinfer.backends.packed.layers import attention_kernels
from sparkinfer.backends.packed.layers.int8 import (
    BLOCK,
    SMALL_BLOCK,
    Int8Linear,
    PrepackedInt8Linear,
    int8_works,
    quantize,
)
from sparkinfer.runner import loaded
from sparkinfer.runner.job import request_of
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.ner import Ner
from sparkinfer.tasks.translation import Translation
from sparkinfer.tasks.zero_shot import ZeroShot
from tests.helpers import MINILM, NER, SST2, T5, run, runner, spans, unload_all
from tests.tiny import SENTENCES

FAST = {"precision": "fast"}
TEXTS = [f"{a} {b}" for a, b in product(SENTENCES[:7], repeat=2)]
WIDE = {"hidden_size": 64, "intermediate_size": 64}
needs_int8 = pytest.mark.skipif(not cpu.has_int8(), reason="This processor has no VNNI.")


@pytest.fixture(autouse=True)
def _fresh():
    unload_all()
    yield
    unload_all()


@pytest.fixture
def only_int8(monkeypatch):
    """As on Cascade Lake and Ice Lake, where even a narrow model gains by int8."""
    monkeypatch.setattr(cpu, "has_bfloat16", bool)
    monkeypatch.setattr(cpu, "has_amx", bool)


def precisions():
    return [backend.precision for backend in loaded._loaded.values()]


def error(ours, exact):
    return float((ours.float() - exact).norm() / exact.norm())


@needs_int8
@pytest.mark.parametrize("kind", [Int8Linear, PrepackedInt8Linear])
def test_an_int8_product_bears_outlying_channels_and_tokens_of_any_size(kind):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(40, 768), torch.randn(128, 768) / 28, torch.randn(128)
    x[:, 308] = 60
    weight[:, 308] = 0
    x[0], x[1], x[2] = 0, x[1] * 1e4, x[2] * 1e-4
    # Without the rotation, the error would be 0.13.
    ours = kind(*quantize(weight, SMALL_BLOCK), SMALL_BLOCK, None).add_to(torch.zeros(40, 128), x)
    assert not ours[0].any()
    assert max(error(a, b) for a, b in zip(ours[1:], x[1:] @ weight.T, strict=True)) < 0.07
    linear = kind(*quantize(weight, BLOCK), BLOCK, bias, "gelu")
    assert error(linear(x[3:]), gelu(x[3:] @ weight.T + bias)) < 0.05


@needs_int8
def test_int8_is_not_taken_where_its_sums_would_saturate(monkeypatch):
    assert int8_works()
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert not int8_works()


@pytest.mark.parametrize("length", [5, 96, 101])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mixed_attention_does_not_read_its_padding(length, dtype):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 4, length, 32).to(dtype)
    assert (
        error(attention_kernels._mixed(*inputs, None, False, 32**-0.5), scaled_dot_product_attention(*inputs.float()))
        < 0.01
    )


@needs_int8
def test_real_models_keep_their_labels_and_spans_in_int8(hub, only_int8):
    ours = run(Classification, hub(SST2), TEXTS, options=FAST)
    assert "int8" in precisions()
    exact = run(Classification, hub(SST2), TEXTS)
    assert [row["label"] for row in ours] == [row["label"] for row in exact]
    np.testing.assert_allclose(*([row["score"] for row in rows] for rows in (ours, exact)), atol=0.06)
    unload_all()
    ours = run(Ner, hub(NER), TEXTS, options=FAST)
    assert "int8" in precisions()
    assert list(map(spans, ours)) == list(map(spans, run(Ner, hub(NER), TEXTS)))


@needs_int8
def test_an_int8_row_is_independent_of_its_neighbours(hub, only_int8):
    together = run(Classification, hub(SST2), TEXTS, options=FAST)
    alone = run(Classification, hub(SST2), TEXTS[::-1], options=FAST | {"batch_size": 1})[::-1]
    np.testing.assert_allclose(*([row["score"] for row in rows] for rows in (together, alone)), atol=1e-5)


@needs_int8
@pytest.mark.parametrize(
    ("task", "head", "config", "arguments"),
    [
        (Classification, "sequence", {}, {}),
        (Classification, "sequence", {"problem_type": "multi_label_classification"}, {}),
        (Classification, "sequence", {}, {"function_to_apply": "none"}),
        (ZeroShot, "sequence", {"labels": ["contradiction", "neutral", "entailment"]}, {"labels": ["a", "b"]}),
        (Ner, "token", {}, {}),
    ],
)
def test_close_calls_are_redone_in_float32(encoder, only_int8, task, head, config, arguments):
    model, texts = encoder("bert", head, **WIDE, **config), [*SENTENCES, *TEXTS]
    ours, exact = runner(task, model, FAST, **arguments), runner(task, model, **arguments)
    encoded = ours.task.encode([texts])
    ours.run(texts)
    quick = next(backend for backend in loaded._loaded.values() if backend.precision == "int8")
    margins = ours.task.margins(encoded, quick.start(encoded.sequences, request_of(ours.task))())
    quick.close_call_margin = np.quantile(margins, 0.3) + 1e-7
    close = np.isin(range(len(texts)), encoded.owners[margins < quick.close_call_margin])
    whole = ~np.isin(range(len(texts)), encoded.owners[margins >= quick.close_call_margin])

    def score(row):
        return sum(item["score"] for item in (row if isinstance(row, list) else [row]))

    errors = np.abs(np.subtract(*(list(map(score, r.run(texts).to_pylist())) for r in (ours, exact))))
    assert errors[whole].max() < 1e-5 < errors[~close].max()


def test_zero_shot_redoes_only_the_labels_near_the_best(encoder):
    model = encoder("bert", "sequence", labels=["contradiction", "neutral", "entailment"], **WIDE)
    task, logits = runner(ZeroShot, model, labels=["a", "b", "c"]).task, np.zeros((6, 3), np.float32)
    logits[:, 2] = [1.0, -2.0, 1.1, 0.0, 3.0, 1.0]
    margins = task.margins(task.encode([["Good.", "Who?"]]), logits)
    np.testing.assert_allclose(margins, [0.1, 3.1, 0.1, 3.0, 2.0, 2.0], atol=1e-5)


def test_a_margin_is_the_gap_between_the_two_best_logits(encoder):
    logits = np.array([[0.0, 3.0, 2.5], [1.0, -4.0, 1.1]], np.float32)
    for function in ("softmax", "sigmoid", "none"):
        task = runner(Classification, encoder("bert", "sequence"), function_to_apply=function).task
        np.testing.assert_allclose(task.margins(task.encode([["a", "b"]]), logits), [0.5, 0.1], atol=1e-5)


@needs_int8
def test_a_model_that_int8_would_spoil_stays_in_floating_point(encoder, only_int8, monkeypatch):
    monkeypatch.setitem(probe.TOLERANCES, "int8", 1e-4)
    model = encoder("bert", "sequence", **WIDE)
    assert run(Classification, model, TEXTS, options=FAST) == run(Classification, model, TEXTS)
    assert set(precisions()) == {"float32"}


def test_a_processor_with_nothing_quicker_runs_float32(encoder, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    run(Classification, encoder("bert", "sequence", **WIDE), TEXTS, options=FAST)
    assert precisions() == ["float32"]


def test_vectors_keep_their_direction(hub):
    texts = [*SENTENCES, " ".join(SENTENCES * 2)]
    ours, exact = (np.array(run(Embedding, hub(MINILM), texts, options=options)) for options in (FAST, {}))
    assert precisions()[0] == ("bfloat16" if cpu.has_bfloat16() else "float32")
    assert (ours * exact).sum(1).min() > 0.999


@needs_int8
@pytest.mark.parametrize(("backend", "kind"), [("auto", "int8"), ("ctranslate2", "int8_float32")])
def test_translation_runs_in_int8(hub, only_int8, backend, kind):
    texts = ["The shop opens at nine.", "Who wrote the letter?"]
    ours = run(Translation, hub(T5), texts, options=FAST | {"backend": backend}, source_lang="en", target_lang="de")
    assert precisions() == [kind]
    assert "neun" in ours[0] and "Brief" in ours[1]
