"""Stores what users store, with the sparkinfer on the path: a Spark ML pipeline, an MLflow model, and a killed run.

In a checkout of a release: PYTHONPATH=. python path/to/store.py NAME.tar.xz
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import mlflow
import psutil
from pyspark.ml import Pipeline

from sparkinfer import classification_udf, embedding_udf, ner_udf, translation_udf
from sparkinfer.cli.main import main
from sparkinfer.ml import InferenceTransformer
from sparkinfer.mlflow import log_model
from sparkinfer.spark.session import get_session
from tests import tiny

TEXTS = [tiny.SENTENCES[i] for i in (0, 1, 4, 6)]


def store_killed_run(root, scratch):
    main(["prepare", str(tiny.encoder(scratch / "tagger", "bert", "token")), str(root / "model")])
    (root / "in").mkdir()
    for file, text in enumerate(TEXTS):
        rows = (json.dumps({"id": file * 5 + row, "text": f"{text} {row}"}) for row in range(5))
        (root / f"in/{file}.jsonl").write_text("\n".join(rows))
        os.utime(root / f"in/{file}.jsonl", (1e9, 1e9 + file))
    line = ["ner", root / "in", "-m", root / "model", "-o", root / "out", "--checkpoint", root / "checkpoint"]
    with subprocess.Popen([sys.executable, "-m", "sparkinfer.cli", *line, "--master=local[1]"]) as job:
        # The second step has begun to write.
        while not ((root / "checkpoint/stream/commits/0").exists() and len(list(root.glob("out/part-*"))) > 3):
            assert job.poll() is None
            time.sleep(0.01)
        for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def store_models(root, scratch):
    """Gives each model's results."""
    unnamed = [f"LABEL_{i}" for i in range(3)]
    udfs = {
        "entities": ner_udf(tiny.encoder(scratch / "a", "bert", "token"), "simple"),
        "unnamed": ner_udf(tiny.encoder(scratch / "b", "bert", "token", unnamed)),
        "vector": embedding_udf(tiny.encoder(scratch / "c", "roberta", "embedding"), "query"),
        "translation": translation_udf(tiny.translator(scratch / "d", "t5"), "fr", "de", num_beams=2),
    }
    frame = get_session("local[1]").createDataFrame([(text,) for text in TEXTS], "text string")
    pipeline = Pipeline(stages=[InferenceTransformer(udf, "text", name) for name, udf in udfs.items()]).fit(frame)
    pipeline.save(str(root / "pipeline"))

    classify = classification_udf(tiny.encoder(scratch / "e", "distilbert", "sequence"), top_k=2)
    mlflow.set_tracking_uri(f"sqlite:///{scratch}/mlflow.db")
    with mlflow.start_run(experiment_id=mlflow.create_experiment("released", str(scratch / "artifacts"))):
        uri = log_model(classify, "mood").model_uri
    shutil.copytree(mlflow.artifacts.download_artifacts(uri, dst_path=str(scratch / "logged")), root / "mlflow")
    return [row.asDict(True) for row in pipeline.transform(frame).withColumn("mood", classify("text")).collect()]


def store(archive):
    with tempfile.TemporaryDirectory() as stored, tempfile.TemporaryDirectory() as scratch:
        root = Path(stored)
        store_killed_run(root, Path(scratch))
        (root / "about.json").write_text(json.dumps({"root": stored, "rows": store_models(root, Path(scratch))}))
        with tarfile.open(archive, "w:xz") as file:
            file.add(root, ".", filter=lambda member: None if "__pycache__" in member.name else member)


if __name__ == "__main__":
    store(sys.argv[1])
