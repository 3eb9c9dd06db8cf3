"""What users stored with a release still opens. `released/store.py` made the archives, with that release's code."""

import json
import sys
import tarfile
from pathlib import Path

import mlflow
import pandas as pd
import pyarrow.parquet as pq
import pyspark
import pytest
import yaml
from pyspark.ml import PipelineModel

from sparkinfer import classification_udf, ner_udf
from sparkinfer.cli.main import main
from tests.test_saving import results, rounded

pytestmark = pytest.mark.versions

# Spark does not read what a later Spark has stored.
ARCHIVES = [
    archive
    for archive in sorted(Path(__file__).with_name("released").glob("*.tar.xz"))
    if archive.name.removesuffix(".tar.xz")[-1] <= pyspark.__version__[0]
]


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda archive: archive.name)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def about(stored):
    return json.loads((stored / "about.json").read_text())


def test_a_saved_pipeline_gives_the_results_that_it_gave(spark, stored, about):
    frame = spark.createDataFrame([(row["text"],) for row in about["rows"]], "text string")
    found = [row.asDict(True) for row in PipelineModel.load(str(stored / "pipeline")).transform(frame).collect()]
    assert found == rounded({name: row[name] for name in row if name != "mood"} for row in about["rows"])


def test_a_logged_model_opens_through_mlflow_and_through_a_factory(stored, about, store, monkeypatch):
    texts, expected = [row["text"] for row in about["rows"]], rounded(row["mood"] for row in about["rows"])
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow puts the model's own code on it.
    model = mlflow.pyfunc.load_model(str(stored / "mlflow"))
    assert list(model.predict(pd.DataFrame({"text": texts}))["result"]) == expected

    # Its id is a row of the store that it was logged to.
    description = stored / "mlflow" / "MLmodel"
    description.write_text(yaml.safe_dump(yaml.safe_load(description.read_text()) | {"model_id": None}))
    mlflow.log_artifacts(str(stored / "mlflow"), stored.name)
    assert results(classification_udf(f"runs:/{store}/{stored.name}"), texts) == expected


def test_a_killed_run_resumes_with_each_row_once(spark, stored, about, capsys):
    # A checkpoint holds absolute paths, so it is moved here by rewriting them.
    for file in [*stored.glob("checkpoint/**/*"), *stored.glob("out/_spark_metadata/*")]:
        if file.suffix == ".crc":
            file.unlink()
        elif file.is_file():
            file.write_text(file.read_text().replace(about["root"], str(stored)))
    finished = spark.read.parquet(str(stored / "out")).count()
    assert 0 < finished < 20

    line = ["ner", stored / "in", "-m", stored / "model", "-o", stored / "out", "--checkpoint", stored / "checkpoint"]
    assert main([*map(str, line), "--files-per-step=3"]) == 0
    assert f"{20 - finished} rows in " in capsys.readouterr().err
    rows = pq.read_table(stored / "out").sort_by("id").to_pydict()
    assert rows["id"] == list(range(20))
    assert rows["entities"] == rounded(results(ner_udf(stored / "model"), rows["text"]))
