"""Two executor processes, each with two pretend GPUs, the stand-in TensorRT, and a disk of its own."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import pyspark
import pytest
from pyspark.sql import functions as F

from sparkinfer import build_engine, classification_udf, each, metrics, rebalance, tensorrt_udf, with_inference
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.redaction import Redaction
from tests.helpers import assert_same_labels, collected, run
from tests.tensorrt import double
from tests.tiny import SENTENCES

SPARK_4 = not pyspark.__version__.startswith("3.")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    return tmp_path_factory.mktemp("executors")


@pytest.fixture(scope="module")
def spark(start_spark, node):
    script = node / "gpus.sh"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["0", "1"]}'\n""")
    script.chmod(0o755)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    connect = {
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
    }
    session = start_spark(
        "local-cluster[2,4,1024]",
        **{
            "spark.worker.resource.gpu.amount": "2",
            "spark.worker.resource.gpu.discoveryScript": str(script),
            "spark.executor.resource.gpu.amount": "2",
            "spark.task.resource.gpu.amount": "1",
            "spark.executor.cores": "4",
            "spark.executor.instances": "2",
            "spark.scheduler.minRegisteredResourcesRatio": "1",
            "spark.cores.max": "8",
            "spark.executorEnv.PYTHONPATH": str(double.FOLDER),
            "spark.executorEnv.SPARKINFER_LOCAL_DIR": str(node),
            "spark.executorEnv.HF_HUB_OFFLINE": "1",
            **(connect if SPARK_4 else {}),
        },
    )
    yield session
    start_spark()


@pytest.fixture(scope="module")
def doubling(tmp_path_factory):
    """An engine that needs no torch on the workers, which keeps them quick to start."""
    import onnx

    folder = tmp_path_factory.mktemp("engine")
    text = "<ir_version: 8, opset_import: ['' : 17]> g (float[n, 2] x) => (float[n, 2] y) { y = Add(x, x) }"
    onnx.save(onnx.parser.parse_model(text.replace("'", '"')), folder / "m.onnx")
    with double.installed():
        return build_engine(folder / "m.onnx", folder / "m.trt", shapes={"x": [(1, 2), (4, 2), (8, 2)]})


def numbers(spark, count, partitions):
    return spark.range(0, count, 1, partitions).withColumn("x", F.array("id", F.lit(1)).cast("array<float>"))


def texts(spark, partitions):
    return spark.createDataFrame(spark.sparkContext.parallelize([(t,) for t in SENTENCES], partitions), "text string")


def test_each_task_runs_on_the_gpu_that_spark_gave_it(spark, doubling):
    udf = tensorrt_udf(doubling, "array<float>")

    @F.udf("string")
    def devices():
        from sparkinfer.spark.devices import task_placement

        return json.dumps([pyspark.TaskContext.get().resources()["gpu"].addresses, task_placement(0).gpu])

    rows = numbers(spark, 12, 12).select("id", udf("x"), devices()).collect()
    assert [row[1] for row in rows] == [[2 * i, 2] for i in range(12)]
    assert {row[2] for row in rows} == {'[["0"], 0]', '[["1"], 1]'}
    assert metrics(udf).devices == {"cuda:0", "cuda:1"}
    assert collected(numbers(spark, 1, 1).select(each(udf)(F.array("x", "x")))) == [[[0, 2], [0, 2]]]


def test_executors_that_cannot_see_the_drivers_files_build_one_engine_and_equal_torch(spark, encoder, tmp_path, node):
    model = shutil.copytree(encoder("distilbert", "sequence"), tmp_path / "model")
    expected = run(Classification, model, SENTENCES)
    udf = classification_udf(model, backend="tensorrt", precision="float32", cache_dir=tmp_path / "cache")
    frame = texts(spark, 4).select(udf("text"))
    shutil.rmtree(tmp_path)
    assert_same_labels(collected(frame), expected)
    assert metrics(udf).backends == {"tensorrt"}
    assert len(list(node.glob("*/tensorrt-*/*/model.trt"))) == 1
    assert len(list(node.glob(f"*/{udf.job.files['model'].key}/*/model.safetensors"))) == 1
    where = F.udf(lambda: import_module("sparkinfer").__file__)
    assert ".zip/sparkinfer/" in collected(spark.range(1).select(where()))[0]


def test_a_cache_that_the_executors_share_does_not_travel_through_spark(spark, doubling, tmp_path, node, monkeypatch):
    monkeypatch.setattr(
        "sparkinfer.models.filesystem._filesystem_type", lambda path: "nfs" * (tmp_path in path.parents)
    )
    udf = tensorrt_udf(shutil.copy(doubling, tmp_path / "m.trt"), "array<float>", cache_dir=tmp_path / "nfs")
    files, copies = spark.sparkContext.listFiles, len(list(node.glob("*/engine-*/*/model.trt")))
    assert collected(numbers(spark, 4, 4).select(udf("x"))) == [[2 * i, 2] for i in range(4)]
    assert not [name for name in spark.sparkContext.listFiles if name not in files and "engine" in name]
    assert len(list(node.glob("*/engine-*/*/model.trt"))) == copies + 1


def test_tasks_per_gpu_doubles_the_tasks_that_run_at_once(spark, tmp_path, caplog):
    spark.range(16).withColumn("day", F.col("id") % 2).repartition(8).write.partitionBy("day").parquet(f"{tmp_path}/t")

    def most_at_once(tasks_per_gpu):
        folder = tmp_path / str(tasks_per_gpu)
        folder.mkdir()

        @F.udf("int")
        def company():
            """Waits for eight tasks to have started, and counts those that have not ended."""
            own = folder / str(os.getpid())
            own.touch()
            deadline = time.time() + (20 if tasks_per_gpu and SPARK_4 else 2)
            while (count := len(list(folder.iterdir()))) < 8 and time.time() < deadline:
                time.sleep(0.05)
            time.sleep(0.3)
            own.unlink()
            return count

        return max(collected(with_inference(spark.range(0, 8, 1, 8), "n", company(), tasks_per_gpu).select("n")))

    assert most_at_once(None) == 4
    assert most_at_once(2) == (8 if SPARK_4 else 4)
    assert ("Set spark.task.resource.gpu.amount=0.5" in caplog.text) != SPARK_4
    twice = with_inference(spark.read.parquet(f"{tmp_path}/t"), "a", F.col("id") + 1, 2)
    twice = with_inference(twice, "b", F.col("a") + 1, 2).where("day = 1")
    assert sorted(collected(twice.select("b"))) == list(range(3, 18, 2))
    assert "PartitionFilters: [isnotnull(day" in twice._jdf.queryExecution().executedPlan().toString()


def test_rebalance_counts_gpus(spark):
    assert rebalance(spark.range(0, 100, 1, 1)).rdd.getNumPartitions() == 12
    assert rebalance(spark.range(0, 100, 1, 5)).rdd.getNumPartitions() == 5


@pytest.mark.skipif(not SPARK_4, reason="the pyspark 3.5 package has no Connect server")
def test_spark_connect_gives_the_same_results(spark, encoder, tmp_path):
    model, tagger = encoder("bert", "sequence"), encoder("bert", "token")
    client = [sys.executable, Path(__file__).with_name("connect_client.py"), model, tagger, tmp_path]
    remote = f"sc://127.0.0.1:{spark.conf.get('spark.connect.grpc.binding.port')}"
    done = subprocess.run(client, env={**os.environ, "SPARK_REMOTE": remote}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found, expected = json.loads(done.stdout), run(Classification, model, ["Good.", "Who wrote the letter?"])
    for name in ("select", "sql", "with_inference"):
        assert_same_labels(found[name], expected)
    assert_same_labels(found["each"], expected[:1])
    assert found["vector_size"] == 4
    assert (found["partitions"], found["engine_type"]) == (12, "struct<a:int>")
    assert found["masked"][:2] == [*run(Redaction, tagger, ["Köln: a@b.io"]), "Köln: [EMAIL]"]
    assert "[" in found["masked"][2]
    assert "Spark Connect has no accumulators" in found["metrics"]


def test_every_row_comes_out_once_when_an_executor_is_killed(spark, doubling, tmp_path):
    marker = tmp_path / "killed"

    @F.udf("array<float>")
    def killing(x):
        if x[0] == 250 and not marker.exists():
            import psutil

            marker.touch()
            executor = next(p for p in psutil.Process().parents() if "CoarseGrainedExecutorBackend" in str(p.cmdline()))
            executor.send_signal(signal.SIGKILL)
        return x

    udf = tensorrt_udf(doubling, "array<float>")
    numbers(spark, 400, 8).select("id", udf(killing("x")).alias("y")).write.parquet(f"{tmp_path}/out")
    assert marker.exists()
    assert sorted(map(tuple, spark.read.parquet(f"{tmp_path}/out").collect())) == [(i, [2 * i, 2]) for i in range(400)]
