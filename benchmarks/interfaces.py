"""Times a task through each interface, from Parquet files to Parquet files, on ten rows and on many."""

import contextlib
import io
import subprocess
import sys
from functools import partial
from itertools import count
from statistics import median

from pyspark.sql import SparkSession

import sparkinfer
from benchmarks.cases import CASES
from benchmarks.timing import report, seconds
from benchmarks.workload import ROWS, for_round, frame_of, halves, thinned
from sparkinfer.cli.main import main as command

CONNECT_SERVER = {
    "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
    "spark.connect.grpc.binding.address": "127.0.0.1",
    "spark.connect.grpc.binding.port": "15992",
}
_VERBS = {
    "classification_udf": "classify",
    "ner_udf": "ner",
    "redaction_udf": "redact",
    "embedding_udf": "embed",
    "translation_udf": "translate",
    "summarization_udf": "summarize",
}


def interfaces(spark, name, client, folder):
    import mlflow

    case = CASES[name]
    udf, outputs = case.udf(), (f"{folder}/out{i}" for i in count())
    spark.udf.register("model", udf)
    mlflow.set_tracking_uri(f"sqlite:///{folder.parent}/mlflow.db")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment(folder.name, f"{folder}/artifacts"))
    with mlflow.start_run():
        logged = mlflow.pyfunc.spark_udf(spark, sparkinfer.mlflow.log_model(udf, "model").model_uri)

    def batch(transform, path):
        transform(spark.read.parquet(path)).write.parquet(next(outputs))

    def streaming(path):
        stream = spark.readStream.schema(", ".join(f"{column} string" for column in case.columns)).parquet(path)
        writer = stream.withColumn("result", udf(*case.columns)).writeStream.trigger(availableNow=True)
        writer.start(next(outputs), format="parquet", checkpointLocation=next(outputs)).awaitTermination()

    def connect(path):
        print(path, next(outputs), sep="\t", file=client.stdin, flush=True)
        assert client.stdout.readline()

    def cli(path):
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in case.keywords.items()]
        with contextlib.redirect_stderr(io.StringIO()) as said:
            status = command([_VERBS[case.factory], path, "--model", case.model, "--output", next(outputs), *flags])
        assert status == 0, said.getvalue()

    return {
        "UDF": partial(batch, lambda df: df.withColumn("result", udf(*case.columns))),
        "with_inference": partial(batch, lambda df: sparkinfer.with_inference(df, "result", udf(*case.columns))),
        "SQL": partial(batch, lambda df: df.selectExpr("*", f"model({', '.join(case.columns)}) result")),
        "Connect": connect,
        "streaming": streaming,
        "MLflow": partial(batch, lambda df: df.withColumn("result", logged(*case.columns))),
    } | ({"command": cli} if case.factory in _VERBS else {})


def measure(spark, name, data, folder, rounds):
    """The seconds that each interface takes, by the count of rows."""
    (tuning, rows), large = halves(name, data), ROWS[name][0]
    paths = (f"{folder}/in{i}" for i in count())

    def saved(rows):
        frame_of(spark, rows, CASES[name].columns).write.parquet(path := next(paths))
        return path

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __name__, name], **pipes) as client:
        ways, warm = interfaces(spark, name, client, folder), saved(tuning[:2])
        times = {size: {way: [] for way in ways} for size in (10, large)}
        for way in ways.values():
            way(warm)
        for turn in range(rounds):
            inputs = {size: saved(thinned(for_round(rows, turn, large), size)) for size in times}
            for label, way in ways.items():
                for size, path in inputs.items():
                    times[size][label].append(seconds(way, path))
    medians = {size: {way: median(took) for way, took in by_way.items()} for size, by_way in times.items()}
    for size, by_way in medians.items():
        report(f"{name}, {size} rows", {way: size / took for way, took in by_way.items()})
    return medians


def connect_client(name):
    """A process holds a classic session or a Connect one, so this runs in its own."""
    spark = SparkSession.builder.remote(f"sc://127.0.0.1:{CONNECT_SERVER['spark.connect.grpc.binding.port']}").create()
    udf = CASES[name].udf()
    for line in sys.stdin:
        source, target = line.rstrip("\n").split("\t")
        spark.read.parquet(source).withColumn("result", udf(*CASES[name].columns)).write.parquet(target)
        print(flush=True)
    spark.stop()


if __name__ == "__main__":
    connect_client(sys.argv[1])
