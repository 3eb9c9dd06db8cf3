"""MLflow, on a real SQLite store, and Spark ML pipelines."""

import json
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import transformers
import yaml
from pyspark.ml import Pipeline, PipelineModel
from sentence_transformers import SentenceTransformer

import sparkinfer
from sparkinfer import ModelError, classification_udf, embedding_udf, ner_udf, translation_udf
from sparkinfer.cli.main import main
from sparkinfer.ml import InferenceTransformer
from sparkinfer.mlflow import log_model
from sparkinfer.runner import saving
from sparkinfer.runner.runner import Placement, Runner
from tests.helpers import assert_same_labels, collected, pipeline
from tests.test_embedding import saved
from tests.tiny import SENTENCES, users_onnx

TEXTS = SENTENCES[:4]


def results(udf, *columns):
    return Runner(udf.job, Placement()).run(*(columns or [TEXTS])).to_pylist()


def rounded(values):
    return json.loads(json.dumps(list(values)), parse_float=lambda text: pytest.approx(float(text), abs=1e-5))


def log_transformers(folder, name, task, **keywords):
    """The flavor's own files, written by its own code."""
    auto = (
        transformers.AutoModelForSeq2SeqLM if "translation" in task else transformers.AutoModelForSequenceClassification
    )
    parts = {
        "model": auto.from_pretrained(folder),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
    }
    signature = mlflow.models.infer_signature("a", "b")
    return mlflow.transformers.log_model(
        parts, name, task=task, signature=signature, pip_requirements=["torch"], **keywords
    )


def test_every_kind_of_uri_runs_on_the_tuned_path_and_an_alias_is_resolved_once(store, encoder):
    models = [encoder("bert", "sequence"), encoder("distilbert", "sequence")]
    for i, model in enumerate(models):
        log_transformers(model, f"m{i}", "text-classification", registered_model_name="main.nlp.mood")
    client = mlflow.MlflowClient()
    client.set_registered_model_alias("main.nlp.mood", "champion", "1")
    by_alias = classification_udf("models:/main.nlp.mood@champion")
    client.set_registered_model_alias("main.nlp.mood", "champion", "2")
    assert by_alias.model_info["model"] == "models:/main.nlp.mood/1"
    assert (by_alias.model_info["revision"], by_alias.model_info["backend"]) == ("1", "packed")
    first, second = (results(classification_udf(model)) for model in models)
    assert results(by_alias) == results(classification_udf(f"runs:/{store}/m0")) == first
    for uri in ("@champion", "/2", "/latest"):
        assert results(classification_udf(f"models:/main.nlp.mood{uri}")) == second
    with pytest.raises(ModelError, match="MLflow cannot give models:/absent/1"):
        classification_udf("models:/absent/1")


def test_a_logged_translation_model_keeps_its_languages(store, translator, encoder, tmp_path):
    # transformers 5 has no translation pipeline to log, so the flavor's folder is rewritten as version 4 left it.
    logged = log_transformers(encoder("bert", "sequence"), "template", "text-classification")
    folder = Path(mlflow.artifacts.download_artifacts(logged.model_uri, dst_path=tmp_path))
    for part, skipped in (("model", "tokenizer*"), ("components/tokenizer", "*.safetensors")):
        shutil.rmtree(folder / part)
        shutil.copytree(translator("t5"), folder / part, ignore=shutil.ignore_patterns(skipped))
    description = yaml.safe_load((folder / "MLmodel").read_text()) | {"model_uuid": "t5", "model_id": None}
    description["flavors"]["transformers"]["task"] = "translation_fr_to_de"
    (folder / "MLmodel").write_text(yaml.safe_dump(description))
    mlflow.log_artifacts(folder, "t5")
    udf = translation_udf(f"runs:/{store}/t5")
    assert udf.model_info["backend"] == "packed"
    assert results(udf) == results(translation_udf(translator("t5"), "fr", "de"))

    description["flavors"]["transformers"]["model_binary"] = "../.."
    (folder / "MLmodel").write_text(yaml.safe_dump(description | {"model_uuid": "escaping"}))
    mlflow.log_artifacts(folder, "escaping")
    with pytest.raises(ModelError, match="outside its own folder"):
        translation_udf(f"runs:/{store}/escaping")


def test_the_sentence_transformers_flavor_keeps_its_pooling(store, encoder, tmp_path):
    model = SentenceTransformer(str(saved(tmp_path, encoder("bert", "embedding"), "max")), device="cpu")
    logged = mlflow.sentence_transformers.log_model(model, "vectors", pip_requirements=["torch"])
    np.testing.assert_allclose(results(embedding_udf(logged.model_uri)), model.encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("task", ["ner", "classification", "embedding", "translation"])
def test_a_logged_udf_gives_the_same_structured_results(spark, store, encoder, translator, tmp_path, monkeypatch, task):
    udf = {
        "ner": lambda: ner_udf(encoder("bert", "token"), "simple"),
        "classification": lambda: classification_udf(encoder("bert", "sequence"), top_k=2),
        "embedding": lambda: embedding_udf(saved(tmp_path / "m", encoder("bert", "embedding"), "max"), "Who: "),
        "translation": lambda: translation_udf(translator("marian"), num_beams=2),
    }[task]()
    uri = log_model(udf, task, registered_model_name=task).model_uri
    monkeypatch.setenv("TRANSFORMERS_CACHE", str(tmp_path / "empty"))
    texts = [*TEXTS, "", None]
    expected = results(udf, texts)
    assert list(mlflow.pyfunc.load_model(uri).predict(pd.DataFrame({"text": texts}))["result"]) == rounded(expected)
    for name in (uri, f"models:/{task}/1"):
        assert results(getattr(sparkinfer, f"{task}_udf")(name), texts) == rounded(expected)
    frame = spark.createDataFrame([(text,) for text in texts], "text string")
    rows = collected(frame.select(mlflow.pyfunc.spark_udf(spark, uri)("text")["result"]))
    assert rows[:-2] == rounded(expected[:-2])
    no_label = {"label": None, "score": None, "scores": []}
    blank_and_null = {"ner": [[], []], "classification": [no_label] * 2, "translation": ["", "None"]}
    assert rows[-2:] == blank_and_null.get(task, [None, None])

    folder = Path(mlflow.artifacts.download_artifacts(uri, dst_path=tmp_path / "files"))
    assert (folder / "code" / "sparkinfer" / "mlflow.py").is_file()
    assert "sparkinfer" not in (folder / "requirements.txt").read_text() + (folder / "conda.yaml").read_text()
    assert "cache" not in (folder / "data" / "job" / "job.json").read_text()


def test_pruning_removes_what_a_loaded_model_prepared(store, encoder, tmp_path, monkeypatch):
    uri = log_model(classification_udf(encoder("bert", "sequence")), "pruned").model_uri
    monkeypatch.setenv("SPARKINFER_LOCAL_DIR", str(tmp_path / "node"))
    mlflow.pyfunc.load_model(uri)
    assert list(tmp_path.rglob("*.safetensors"))
    assert main(["cache", "prune", "--all", "--cache-dir", str(tmp_path / "cache")]) == 0
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_classifier_can_be_logged_for_pairs(store, encoder):
    udf = classification_udf(encoder("bert", "sequence"))
    loaded = mlflow.pyfunc.load_model(log_model(udf, "pairs", pairs=True).model_uri)
    found = loaded.predict(pd.DataFrame({"text_pair": TEXTS[::-1], "text": TEXTS}))
    assert list(found["result"]) == rounded(results(udf, TEXTS, TEXTS[::-1]))


def test_a_pipeline_model_loads_with_an_empty_cache_and_no_source(spark, encoder, tmp_path, monkeypatch):
    source = shutil.copytree(encoder("distilbert", "sequence"), tmp_path / "source")
    udf = classification_udf(source, top_k=2, engine=users_onnx(source, source, "sequence"))
    stages = [InferenceTransformer(udf, inputCols=["a", "b"], outputCol="mood")]
    frame = spark.createDataFrame([("Good.", text) for text in TEXTS], "a string, b string")
    Pipeline(stages=stages).fit(frame).save(f"{tmp_path}/saved model")
    expected = results(udf, ["Good."] * 4, TEXTS)
    shutil.rmtree(source)
    monkeypatch.setenv("TRANSFORMERS_CACHE", str(tmp_path / "empty"))
    loaded = PipelineModel.load(f"{tmp_path}/saved model")
    assert (loaded.stages[0].uid, loaded.stages[0].udf.model_info["backend"]) == (stages[0].uid, "onnx")
    assert collected(loaded.transform(frame).select("mood")) == expected


def test_format_1_opens_and_a_later_format_is_refused(encoder, tmp_path):
    """The folder as format 1 has it. Its model is a plain transformers folder."""
    model = shutil.copytree(encoder("bert", "sequence"), tmp_path / "model")
    options = {
        "top_k": 2,
        "trust_remote_code": False,
        "device": "auto",
        "precision": "auto",
        "backend": "auto",
    }
    options |= {
        "engine": None,
        "batch_size": None,
        "long_text": None,
        "max_length": None,
        "on_error": "raise",
    }
    job = {"format": 1, "task": "classification", "model": None, "revision": None, "options": options}
    (tmp_path / "job.json").write_text(json.dumps(job))
    assert_same_labels(
        Runner(saving.load(tmp_path), Placement()).run(TEXTS).to_pylist(),
        pipeline("text-classification", model)(TEXTS),
    )
    (tmp_path / "job.json").write_text(json.dumps(job | {"format": 2}))
    with pytest.raises(ModelError, match="by a later sparkinfer"):
        saving.load(tmp_path)


def test_metrics_can_be_logged_to_a_run(store, encoder):
    mlflow.log_metrics(sparkinfer.metrics(ner_udf(encoder("bert", "token"))).numbers())
    assert mlflow.get_run(store).data.metrics["rows"] == 0
