"""The notebooks' Python cells, on local Spark, with stand-ins for what Databricks adds."""

import ast
import sys
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest

from tests.helpers import assert_same_entities, assert_same_labels, generate, pipeline
from tests.test_prompts import chat_model
from tests.tiny import SENTENCES

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
TEXTS = [SENTENCES[i] for i in (0, 1, 4, 6)]


@pytest.fixture
def run(spark, cache_dir, monkeypatch):
    """Gives a notebook's variables, its widgets' defaults, and all that it showed."""
    spark.createDataFrame([(text,) for text in TEXTS], "review string").createOrReplaceTempView("reviews")
    monkeypatch.setenv("TRANSFORMERS_CACHE", "replaced by the notebook")

    def run(name, **given):
        given = {"table": "reviews", "device": -1, "cache": cache_dir} | given
        defaults, shown = {}, []

        def declare(widget, default, *_):
            defaults[widget] = default

        def get(widget):
            return str(given.get(widget, defaults[widget]))

        variables = {
            "spark": spark,
            "dbutils": SimpleNamespace(widgets=SimpleNamespace(text=declare, dropdown=declare, get=get)),
            "display": lambda frame: shown.append([row.asDict(recursive=True) for row in frame.collect()]),
        }
        source = (NOTEBOOKS / f"{name}.py").read_text()
        assert source.startswith("# Databricks notebook source\n")
        for cell in source.split("# COMMAND ----------"):
            code = ast.parse(cell)
            # A notebook shows the value of a cell's last expression.
            last = code.body.pop() if code.body and isinstance(code.body[-1], ast.Expr) else None
            exec(compile(code, name, "exec"), variables)
            value = last and eval(compile(ast.Expression(last.value), name, "eval"), variables)
            if value is not None:
                shown.append(value)
        assert set(given) <= set(defaults)
        assert defaults["device"] == "0"
        assert defaults["cache"].startswith(("/dbfs/", "/Volumes/"))
        return SimpleNamespace(**variables, shown=shown)

    return run


def in_order(rows, column):
    assert sorted(row["text"] for row in rows) == sorted(TEXTS)
    return [row[column] for row in sorted(rows, key=lambda row: TEXTS.index(row["text"]))]


def test_translation_and_ner_are_saved_counted_and_masked(run, translator, encoder):
    marian, tagger = translator("marian"), encoder("bert", "token")
    notebook = run("translation_and_ner", translation_model=marian, ner_model=tagger, output_table="tagged")
    rows, highlighted, counted, masked, counts = notebook.shown
    assert in_order(rows, "translation") == generate(marian, TEXTS)
    expected = pipeline("token-classification", tagger, aggregation_strategy="first")(TEXTS)
    assert_same_entities(in_order(rows, "entities"), expected)
    groups = [entity["entity_group"] for row in expected for entity in row]
    assert highlighted._repr_html_().count("<mark") == sum(row["count"] for row in counted) == len(groups)
    assert sum(row["masked"].count("[PER]") for row in masked) == groups.count("PER") > 0
    assert counts.rows == len(TEXTS)


def test_tickets_get_a_topic_and_typed_facts(run, encoder, tmp_path):
    model = chat_model(encoder, tmp_path, max_position_embeddings=512)
    topics, facts, counts = run("language_model_over_a_table", model=model, table="").shown
    assert len(topics) == len(facts) == counts.rows == 3
    assert all(row["label"] in ("billing", "delivery", "other") and row["score"] > 1 / 3 for row in topics)
    assert all(row["error"] is None and row["wants_refund"] in (True, False) for row in facts)
    assert counts.output_tokens > 0


def test_tuning_measures_each_setting(run, encoder):
    notebook = run("tuning", model=encoder("bert", "sequence"), rows=3, batch_sizes=1, tasks_per_gpu=2)
    measures = [row for table in notebook.shown[:3] for row in table]
    assert {row["setting"]: row["batches"] for row in measures if "tasks" not in row["setting"]} == {
        "batch_size=None": 1,
        "batch_size=1": 3,
        "one partition": 1,
        "rebalance": 1,
    }
    assert measures[-1]["setting"] == "tasks_per_gpu=2"
    assert all(row["rows_a_second"] > 0 and row["batch_ms"] > 0 for row in measures)


def test_the_tensorrt_notebook_runs_on_onnx(run, encoder, tmp_path):
    model = encoder("bert", "sequence")
    notebook = run("tensorrt_engines", model=model, backend="onnx", engine_folder=tmp_path)
    expected = pipeline("text-classification", model)(TEXTS)
    assert_same_labels(in_order(notebook.shown[0], "sentiment"), expected)
    assert notebook.by_name.model_info["backend"] == notebook.from_file.model_info["backend"] == "onnx"
    assert notebook.agreement.same_label == 1
    assert notebook.agreement.largest_score_gap < 1e-4


@pytest.fixture
def store(tmp_path, monkeypatch):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.setattr(sys, "path", list(sys.path))  # Loading a model adds its code.
    mlflow.set_tracking_uri(uri)
    monkeypatch.chdir(tmp_path)  # MLflow makes a folder, mlruns, wherever it first opens a store.
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("notebook", str(tmp_path / "artifacts")))
    yield uri
    mlflow.set_registry_uri(None)


def test_a_registered_model_runs_by_its_alias_and_its_run_is_recorded(run, encoder, store):
    model = encoder("bert", "sequence")
    notebook = run("mlflow_registry", model=model, registry=store, output_table="sentiments")
    rows, predicted = notebook.shown
    expected = pipeline("text-classification", model)(TEXTS)
    assert_same_labels(in_order(rows, "sentiment"), expected)
    assert_same_labels(list(predicted["result"]), expected)
    assert all(len(row["sentiment"]["scores"]) == 2 for row in rows)
    recorded = mlflow.get_run(notebook.run.info.run_id).data
    assert recorded.params == {"model": "models:/main.default.sparkinfer_sentiment/1"}
    assert recorded.metrics["rows"] == len(TEXTS)
