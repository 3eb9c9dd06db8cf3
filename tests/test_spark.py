"""The UDFs on real Spark, in local mode."""

import json
import os
import subprocess
import sys

import pytest
from pyspark import cloudpickle
from pyspark.sql import functions as F

import sparkinfer
from sparkinfer import OptionError, classification_udf, embedding_udf, metrics, ner_udf, translation_udf
from sparkinfer.spark.udf import ARROW_UDF
from tests.helpers import collected, run
from tests.tiny import SENTENCES

ROWS = [SENTENCES[0], None, "", SENTENCES[2], " \n", SENTENCES[0], " ".join(SENTENCES)]


@pytest.fixture(scope="module")
def texts(spark):
    return spark.createDataFrame([(text,) for text in ROWS], "text string")


@pytest.fixture(scope="module")
def udfs(encoder, translator):
    return {
        "translation": translation_udf(translator("marian")),
        "ner": ner_udf(encoder("bert", "token")),
        "classification": classification_udf(encoder("bert", "sequence"), top_k=2),
        "embedding": embedding_udf(encoder("bert", "embedding")),
        "chunk": sparkinfer.chunk_udf(encoder("bert", "embedding")),
    }


SCORED = "label:string,score:float"
NO_LABEL = {"label": None, "score": None, "scores": None}


@pytest.mark.parametrize(
    ("name", "schema", "null", "blank"),
    [
        ("translation", "string", None, ""),
        ("ner", "array<struct<word:string,entity_group:string,score:float,start:int,end:int>>", None, []),
        ("classification", f"struct<{SCORED},scores:array<struct<{SCORED}>>>", NO_LABEL, NO_LABEL),
        ("embedding", "array<float>", None, None),
        ("chunk", "array<struct<text:string,start:int,end:int>>", None, []),
    ],
)
def test_each_udf_gives_the_runners_results_with_nulls_and_blanks(texts, udfs, name, schema, null, blank):
    udf = udfs[name]
    frame = texts.select(udf("text"))
    assert frame.dtypes == [(f"{name}(text)", schema)]
    results = collected(frame)
    assert [results[1], results[2], results[4]] == [null, blank, blank]
    assert results == run(udf.job.task_type, udf.job.source, ROWS, **udf.job.arguments)
    assert results[0] == results[5]
    assert len(cloudpickle.dumps(udf.func)) < 10_000


def test_udfs_work_in_sql_on_pairs_and_in_a_chain(spark, texts, udfs):
    spark.udf.register("classify", udfs["classification"])
    spark.udf.register("to_french", udfs["translation"])
    texts.createOrReplaceTempView("texts")
    expected = collected(texts.select(udfs["classification"](udfs["translation"]("text"), F.lit("Good."))))
    assert collected(spark.sql("SELECT classify(to_french(text), 'Good.') FROM texts")) == expected
    assert expected[0]["label"]


def test_twenty_partitions_load_the_model_once_and_the_counts_are_exact(spark, encoder, monkeypatch):
    # Spark takes turns among the idle workers that other tests left. Another environment has none.
    monkeypatch.setitem(spark.sparkContext.environment, "FRESH_WORKERS", "1")
    udf = embedding_udf(encoder("distilbert", "embedding"))
    frame = spark.createDataFrame([(text,) for text in ROWS * 10], "text string").repartition(20)
    frame.select(udf("text")).write.format("noop").mode("overwrite").save()
    counted = metrics(udf)
    assert (counted.model_loads, counted.rows, counted.nulls, counted.cuts) == (1, 70, 10, 10)
    assert (counted.backends, counted.devices) == ({"packed"}, {"cpu"})
    assert 0 < counted.numbers()["batch_ms_p50"] <= counted.numbers()["batch_ms_p99"]
    assert "nulls" in repr(counted)
    assert "<th>backend</th><td>packed</td>" in counted._repr_html_()


def test_a_row_that_is_not_utf8_fails_alone(spark, encoder):
    udf = ner_udf(encoder("bert", "token"), on_error="report")
    frame = spark.sql("SELECT CAST(b AS STRING) text FROM VALUES (X'4B6FFF'), (X'476F6F642E'), (NULL) t(b)")
    bad, good, null = collected(frame.select(udf("text")))
    assert bad == {"result": None, "error": "The text is not valid UTF-8.", "truncated": False}
    assert good == {
        "result": run(udf.job.task_type, udf.job.source, ["Good."])[0],
        "error": None,
        "truncated": False,
    }
    assert null == {"result": None, "error": None, "truncated": None}


def test_an_error_tells_how_to_find_its_row(texts, encoder):
    udf = classification_udf(encoder("bert", "sequence"), long_text="error")
    with pytest.raises(Exception, match="too many for a window") as raised:
        texts.select(udf("text")).collect()
    assert "Wojciechowski" not in str(raised.value)
    digest = str(raised.value).split("LIKE '")[1].split("'")[0]
    assert collected(texts.where(f"sha2(text, 256) LIKE '{digest}'")) == [ROWS[-1]]


def test_wrong_columns_are_refused_by_name(spark, udfs):
    with pytest.raises(Exception, match=r"The column `id` is (int64|bigint), and this model reads string"):
        spark.range(2).select(udfs["embedding"]("id")).collect()
    with pytest.raises(OptionError, match=r"takes the columns \(text\), but was given 2"):
        udfs["ner"]("a", "b")


def test_model_info_tells_what_the_udf_is_pinned_to(udfs, encoder):
    info = json.loads(json.dumps(udfs["classification"].model_info))
    assert info["model"] == str(encoder("bert", "sequence"))
    assert (info["backend"], info["options"]["top_k"], info["options"]["on_error"]) == ("packed", 2, "raise")


@pytest.mark.skipif(not ARROW_UDF, reason="this Spark has only the pandas path")
def test_the_pandas_path_gives_the_same_results(texts, udfs, monkeypatch):
    expected = collected(texts.select(udfs["classification"]("text")))
    monkeypatch.setattr("sparkinfer.spark.udf.ARROW_UDF", None)
    assert collected(texts.select(udfs["classification"]("text"))) == expected


def test_streaming_restarts_from_its_checkpoint(spark, udfs, tmp_path):
    for batch in (SENTENCES[:2], SENTENCES[2:5]):
        spark.createDataFrame([(t,) for t in batch], "text string").write.mode("append").parquet(f"{tmp_path}/in")
        stream = spark.readStream.schema("text string").parquet(f"{tmp_path}/in")
        writer = sparkinfer.with_inference(stream, "french", udfs["translation"]("text")).writeStream
        query = writer.trigger(availableNow=True).option("checkpointLocation", f"{tmp_path}/state")
        query.start(f"{tmp_path}/out", format="parquet").awaitTermination()
    expected = run(udfs["translation"].job.task_type, udfs["translation"].job.source, SENTENCES[:5])
    written = sorted(map(tuple, spark.read.parquet(f"{tmp_path}/out").collect()))
    assert written == sorted(zip(SENTENCES, expected, strict=False))


@pytest.mark.parametrize(("name", "unwanted"), [("ner", {"transformers", "numba"}), ("translation", {"transformers"})])
def test_workers_on_the_tuned_paths_import_no_more_than_they_need(udfs, name, unwanted):
    program = (
        "import pickle, sys; from sparkinfer.runner.runner import Placement, Runner;"
        "Runner(pickle.load(sys.stdin.buffer), Placement()).run(['Good.']); print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], input=cloudpickle.dumps(udfs[name].job), capture_output=True)
    assert done.returncode == 0, done.stderr
    assert not {*unwanted, "pyspark"} & set(done.stdout.decode().split())


def test_local_workers_use_the_drivers_python(spark, udfs, monkeypatch):
    monkeypatch.setattr(spark.sparkContext, "pythonExec", "python3")
    monkeypatch.setenv("PYSPARK_PYTHON", "python3")
    udfs["ner"]("text")
    assert spark.sparkContext.pythonExec == "python3"
    del os.environ["PYSPARK_PYTHON"]
    udfs["ner"]("text")
    assert spark.sparkContext.pythonExec == sys.executable


def test_a_missing_java_is_named(monkeypatch, tmp_path):
    from sparkinfer.spark.session import get_session

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    with pytest.raises(sparkinfer.SparkInferError, match="apt install openjdk-17"):
        get_session()
