"""Times one model through each interface against the plain UDF, and the first rows of a new application.

python -m benchmarks.interfaces DATA
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks.cases import CASES
from benchmarks.speed import job, plain_udf, rows_of
from benchmarks.timing import report, seconds

CASE, SIZES, ROUNDS = "sst2", (10, 700), 3
QUIET = {"spark.ui.showConsoleProgress": "false"}
_CONNECT = {
    "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
    "spark.connect.grpc.binding.address": "127.0.0.1",
    "spark.connect.grpc.binding.port": "15992",
}


def interfaces(spark, client, folder):
    """Each reads a folder of Parquet files and writes another."""
    import mlflow

    import sparkinfer
    from sparkinfer.cli.main import main as command

    udf, outputs = CASES[CASE].udf(), (f"{folder}/out{i}" for i in count())
    spark.udf.register("classify", udf)
    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("interfaces", f"{folder}/artifacts"))
    logged = mlflow.pyfunc.spark_udf(spark, sparkinfer.mlflow.log_model(udf, "model").model_uri)

    def batch(transform, path):
        transform(spark.read.parquet(path)).write.parquet(next(outputs))

    def streaming(path):
        stream = spark.readStream.schema("text string").parquet(path).withColumn("label", udf("text"))
        writer = stream.writeStream.trigger(availableNow=True).option("checkpointLocation", next(outputs))
        writer.start(next(outputs), format="parquet").awaitTermination()

    def connect(path):
        print(path, next(outputs), file=client.stdin, flush=True)
        assert client.stdout.readline()

    def cli(path):
        assert command(["classify", path, "--model", CASES[CASE].model, "--output", next(outputs)]) == 0

    return {
        "UDF": partial(batch, lambda df: df.withColumn("label", udf("text"))),
        "with_inference": partial(batch, lambda df: sparkinfer.with_inference(df, "label", udf("text"))),
        "SQL": partial(batch, lambda df: df.selectExpr("*", "classify(text) label")),
        "Connect": connect,
        "streaming": streaming,
        "MLflow's spark_udf on our logged model": partial(batch, lambda df: df.withColumn("label", logged("text"))),
        "the command, in a running session": cli,
    }


def connect_client():
    spark, udf = SparkSession.builder.remote("sc://127.0.0.1:15992").getOrCreate(), CASES[CASE].udf()
    for source, target in map(str.split, sys.stdin):
        spark.read.parquet(source).withColumn("label", udf("text")).write.parquet(target)
        print(flush=True)


def first_rows(who):
    """Prints the seconds from a started session to ten rows."""
    from benchmarks.recipes import recipe

    spark = SparkSession.builder.master("local[2]").config(map=QUIET).getOrCreate()
    frame = spark.range(0, 10, 1, 1).selectExpr("concat('A fine film, part ', id) text")
    frame.collect()
    began = time.perf_counter()
    job(CASES[CASE].udf() if who == "ours" else plain_udf(recipe, CASE, 16), frame)
    print(time.perf_counter() - began)


def _python(call):
    return [sys.executable, "-c", f"from benchmarks.interfaces import *; {call}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    rows = rows_of(CASE, parser.parse_args().data)
    os.environ.update(OMP_NUM_THREADS="1", PYSPARK_PYTHON=sys.executable)
    spark = SparkSession.builder.master("local[2]").config(map=QUIET | _CONNECT).getOrCreate()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(_python("connect_client()"), **pipes) as client,
    ):
        ways = interfaces(spark, client, folder)
        for size in SIZES:
            times = {name: [] for name in ways}
            # The first round of the first size loads the models, and the median leaves it out.
            for turn in range(ROUNDS):
                path = f"{folder}/in{size}-{turn}"
                spark.createDataFrame(rows[turn * size :][:size], "text string").repartition(2).write.parquet(path)
                for name, way in ways.items():
                    times[name].append(seconds(way, path))
            report(f"{size} rows", {name: size / sorted(took)[ROUNDS // 2] for name, took in times.items()})
    spark.stop()
    for who in ("ours", "recipe") * 2:
        took = subprocess.run(_python(f"first_rows({who!r})"), capture_output=True, text=True, check=True).stdout
        print(f"First ten rows of a new application, {who}: {float(took):.1f} s")


if __name__ == "__main__":
    main()
