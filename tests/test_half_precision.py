"""Half precision on a simulated GPU: which models take it, and what happens when it overflows."""

import numpy as np
import pyarrow as pa
import pytest
from safetensors.torch import load_file, save_file

from sparkinfer.backends.base import Placement
from sparkinfer.runner import loaded
from sparkinfer.runner.job import plan
from sparkinfer.runner.runner import Runner
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.pipeline import Pipeline, spell_schema
from tests import simulated_cuda, tiny
from tests.helpers import assert_same_labels, pipeline, run, runner
from tests.simulated_cuda import A100, T4
from tests.test_pipelines import png, vision  # noqa: F401

GENERAL = {"backend": "transformers"}
PLAIN = tiny.SENTENCES[:6]
MARKED = [f"Z {text}" for text in PLAIN]
"""These overflow float16 in the model `marked`."""


def scaled(folder, head, rows):
    model = tiny.encoder(folder, "bert", head)
    weights = load_file(model / "model.safetensors")
    table = next(tensor for name, tensor in weights.items() if "word_embeddings" in name)
    table[rows] *= 1e6
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    token = tiny.wordpiece(True).convert_tokens_to_ids("Z")
    return {head: scaled(tmp_path_factory.mktemp(head), head, token) for head in ("sequence", "embedding")}


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    return {head: scaled(tmp_path_factory.mktemp(head), head, slice(None)) for head in ("sequence", "embedding")}


def precisions():
    return [model.precision for model in loaded._loaded.values()]


def pipeline_runner(task, model, **arguments):
    return Runner(plan(Pipeline, model, {}, task=task, **arguments), Placement(0))


def assert_same_features(ours, model, texts, tolerance):
    for row, expected in zip(ours, map(pipeline("feature-extraction", model), texts), strict=True):
        np.testing.assert_allclose(row, expected, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize(("capability", "expected"), [(A100, "bfloat16"), (T4, "float32")])
def test_a_model_that_overflows_float16_is_found_out_on_loading(overflowing, capability, expected):
    with simulated_cuda.installed(capability):
        labels = run(Classification, overflowing["sequence"], PLAIN, options=GENERAL, gpu=0)
        features = pipeline_runner("feature-extraction", overflowing["embedding"]).run(PLAIN).to_pylist()
        assert precisions() == [expected, expected]
    assert_same_labels(labels, pipeline("text-classification", overflowing["sequence"])(PLAIN), 0.03)
    assert_same_features(features, overflowing["embedding"], PLAIN, 0.1)


@pytest.mark.parametrize(("capability", "expected"), [(A100, "bfloat16"), (T4, "float32")])
@pytest.mark.parametrize("family", ["gemma", "gemma3_text"])
def test_gemma_never_defaults_to_float16(encoder, family, capability, expected):
    model = encoder(family, "embedding", head_dim=16, num_key_value_heads=2)
    with simulated_cuda.installed(capability):
        assert np.isfinite(run(Embedding, model, PLAIN[:2], gpu=0)).all()
        assert precisions() == [expected]


@pytest.mark.versions
def test_an_image_pipeline_defaults_to_float16(vision):  # noqa: F811
    with simulated_cuda.installed():
        ours = pipeline_runner("image-classification", vision).run([png(0), png(1)]).to_pylist()
        assert precisions() == ["float16"]
    exact = Runner(plan(Pipeline, vision, {}, task="image-classification"), Placement()).run([png(0), png(1)])
    for row, expected in zip(ours, exact.to_pylist(), strict=True):
        assert_same_labels(row, expected, 0.01)


def test_a_pipeline_that_generates_stays_in_float32(encoder):
    schema = spell_schema(pa.list_(pa.struct([("generated_text", pa.string())])))
    ours = pipeline_runner(
        "text-generation", encoder("gpt2", "causal"), schema=schema, parameters={"max_new_tokens": 1}
    )
    with simulated_cuda.installed():
        assert ours.run(["Good."])[0][0]["generated_text"].as_py().startswith("Good.")
        assert precisions() == ["float32"]


def test_a_pipelines_row_that_overflows_is_redone(marked):
    texts = [*PLAIN[:2], MARKED[0]]
    with simulated_cuda.installed():
        ours = pipeline_runner("feature-extraction", marked["embedding"]).run(texts).to_pylist()
        assert precisions() == ["float16", "float32"]
    assert_same_features(ours, marked["embedding"], texts, 0.02)


@pytest.mark.parametrize("backend", ["torch", "transformers"])
def test_float16_is_dropped_for_good_once_most_of_a_batch_overflows(marked, caplog, backend):
    model, options = marked["sequence"], {"backend": backend}
    exact = pipeline("text-classification", model)(MARKED + PLAIN)
    with simulated_cuda.installed():
        ours = runner(Classification, model, options, gpu=0)
        for texts in (MARKED[:1], PLAIN, MARKED + PLAIN, MARKED[:3], PLAIN):  # None of these is reason enough.
            ours.run(texts)
        assert "float16" in precisions() and "overflowed" not in caplog.text
        assert_same_labels(ours.run(MARKED + PLAIN[:2]).to_pylist(), exact[:8], 0.01)
        later_task = runner(Classification, model, options, gpu=0)
        assert_same_labels(later_task.run(PLAIN).to_pylist(), exact[6:])
        assert (precisions(), later_task.counters.model_loads) == (["float32"], 0)
    assert caplog.text.count("overflowed float16") == 1
