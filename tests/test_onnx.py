import numpy as np
import onnx
import pytest

from sparkinfer import EngineError, OptionError, export_onnx
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.ner import Ner
from sparkinfer.tasks.translation import Translation
from tests.helpers import assert_same_entities, assert_same_labels, pipeline, run, runner
from tests.test_embedding import assert_matches, saved
from tests.tiny import SENTENCES, users_onnx

SHORT = [text[:28] for text in SENTENCES]
ONNX = {"backend": "onnx"}


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "electra"])
def test_classification_matches_the_pipeline(encoder, family):
    model = encoder(family, "sequence")
    pairs = [{"text": a, "text_pair": b} for a, b in zip(SHORT, SHORT[::-1], strict=True)]
    reference = pipeline("text-classification", model)
    assert_same_labels(run(Classification, model, SHORT, options=ONNX, on="onnx"), reference(SHORT))
    assert_same_labels(run(Classification, model, SHORT, SHORT[::-1], options=ONNX), reference(pairs))


def test_ner_matches_the_pipeline(encoder):
    model = encoder("bert", "token")
    reference = pipeline("ner", model, aggregation_strategy="first")(SHORT)
    assert_same_entities(run(Ner, model, SHORT, options=ONNX, on="onnx"), reference)


@pytest.mark.parametrize("mode", ["cls", "max", "weightedmean", "lasttoken"])
def test_pooling_is_inside_the_graph(encoder, tmp_path, mode):
    from sentence_transformers import models

    model = saved(tmp_path, encoder("bert", "embedding"), mode, [models.Dense(32, 8), models.Normalize()])
    assert_matches(model, "onnx", on="onnx")


@pytest.mark.parametrize(("precision", "kind"), [("float16", "FLOAT16"), ("bfloat16", "BFLOAT16"), ("auto", "FLOAT")])
def test_the_export_has_the_precision_asked_for_and_float32_outputs(encoder, tmp_path, precision, kind):
    graph = onnx.load(export_onnx(encoder("bert", "sequence"), tmp_path / "m.onnx", precision=precision)).graph
    assert {t.data_type for t in graph.initializer if len(t.dims) == 2} == {getattr(onnx.TensorProto, kind)}
    assert [t.type.tensor_type.elem_type for t in graph.output] == [onnx.TensorProto.FLOAT]
    assert {tuple(d.dim_param for d in t.type.tensor_type.shape.dim) for t in graph.input} == {("batch", "length")}


@pytest.mark.parametrize("shape", [None, (2, 48)])
def test_the_users_own_file_runs(encoder, tmp_path, shape):
    model = encoder("distilbert", "sequence")
    file = users_onnx(tmp_path, model, "sequence", shape=shape)
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights.bin")
    ours = run(Classification, model, SHORT[:5], options={"engine": file}, on="onnx")
    assert_same_labels(ours, pipeline("text-classification", model)(SHORT[:5]))


def test_a_file_that_ends_at_the_hidden_states_is_pooled(encoder, tmp_path):
    model = encoder("bert", "embedding")
    ours = run(Embedding, model, SHORT, options={"engine": users_onnx(tmp_path, model, "embedding")})
    np.testing.assert_allclose(ours, run(Embedding, model, SHORT), atol=1e-4)


def test_a_file_from_another_model_is_refused(encoder, tmp_path):
    file = users_onnx(tmp_path, encoder("distilbert", "sequence"), "sequence")
    with pytest.raises(EngineError, match="Pass the model that the engine was built from"):
        run(Classification, encoder("bert", "sequence"), SHORT, options={"engine": file, "on_error": "null"})


def test_an_export_that_differs_from_its_model_is_not_kept(encoder, monkeypatch):
    from sparkinfer.backends.transformers.encoder import PaddedNetwork

    model, forward = encoder("distilbert", "token", hidden_dim=40), PaddedNetwork.forward  # No other test exports it.
    monkeypatch.setattr(PaddedNetwork, "forward", lambda self, ids, mask: forward(self, ids, mask * 0 + 1))
    with pytest.raises(EngineError, match="away from the model's"):
        runner(Ner, model, ONNX)
    monkeypatch.undo()
    assert any(run(Ner, model, SHORT, options=ONNX))


@pytest.mark.parametrize("backend", ["onnx", "tensorrt"])
def test_a_model_that_generates_text_is_refused(translator, backend):
    with pytest.raises(OptionError, match="not used for text generation"):
        runner(Translation, translator("marian"), {"backend": backend})


@pytest.mark.parametrize(("content", "message"), [(None, "missing or empty"), (b"\xff" * 9, "not a whole ONNX")])
def test_a_bad_file_is_refused_on_the_driver(encoder, tmp_path, content, message):
    if content:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(EngineError, match=message):
        runner(Classification, encoder("bert", "sequence"), {"engine": tmp_path / "m.onnx"})
