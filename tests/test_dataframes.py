"""The functions that take DataFrames and columns."""

import pytest
from pyspark.sql import functions as F

from sparkinfer import OptionError, metrics, ner_udf, rebalance, redact, show_entities, with_inference
from tests.helpers import collected
from tests.tiny import SENTENCES

ENTITIES = "array<struct<word string, entity_group string, score float, start int, end int>>"
TEXT = "😀 <b>Ann</b> & Bo met in Köln."
FOUND = [("Köln", "<LOC>", 1.0, 25, 29), ("Ann", "PER", 1.0, 5, 8), ("Bo", "PER", 1.0, 15, 17)]


@pytest.fixture(scope="module")
def tagged(spark):
    rows = [("a", TEXT, FOUND), ("b", "Nobody.", []), ("c", "Unknown.", None), ("d", None, None)]
    return spark.createDataFrame(rows, f"id string, body string, found {ENTITIES}")


def test_the_model_runs_once_a_row_and_partitions_are_still_pruned(spark, encoder, tmp_path, caplog):
    rows = [(i % 2, text) for i, text in enumerate([*SENTENCES, None, None])]
    spark.createDataFrame(rows, "day int, text string").write.partitionBy("day").parquet(f"{tmp_path}/t")
    udf = ner_udf(encoder("bert", "token"))
    frame = with_inference(spark.read.parquet(f"{tmp_path}/t"), "found", udf("text"), tasks_per_gpu=2)
    with_inference(frame, "again", udf("text"), tasks_per_gpu=2)
    assert metrics(udf).rows == 0
    assert caplog.text.count("tasks_per_gpu has no effect") == 1

    sizes = spark.range(100).withColumnRenamed("id", "size")
    query = frame.where("day = 1 AND size(found) > 0").join(F.broadcast(sizes), F.size("found") == F.col("size"))
    assert query.select(F.explode("found")).collect()
    assert metrics(udf).rows == 7
    assert frame.count() == 14


def test_rebalance_leaves_enough_partitions_alone_and_runs_nothing(spark):
    frame = spark.range(0, 10, 1, 2)
    assert rebalance(frame) is frame
    failing = frame.groupBy(F.raise_error(F.col("id").cast("string")).cast("int")).count()
    assert "Repartition 3" in rebalance(failing)._jdf.queryExecution().logical().toString()


def test_redact_masks_the_entities_and_keeps_nulls(tagged):
    rest = ["Nobody.", None, None]
    assert collected(tagged.select(redact("body", "found"))) == [
        "😀 <b>[PER]</b> & [PER] met in [<LOC>].",
        *rest,
    ]
    only_people = ["😀 <b>[PER]</b> & [PER] met in Köln.", *rest]
    assert collected(tagged.select(redact("body", "found", ["PER", "it's"]))) == only_people


def test_redact_leaks_nothing_from_overlapping_entities_and_copes_with_a_book(spark):
    nested = [("", "A", 1.0, 0, 6), ("", "B", 1.0, 2, 3), ("", "C", 1.0, 7, 8)]
    many = [("", "N", 1.0, 4 * i, 4 * i + 2) for i in range(50_000)]
    frame = spark.createDataFrame([("secret x", nested), ("é😀, " * 50_000, many), ("", [])], f"t string, e {ENTITIES}")
    assert collected(frame.select(redact("t", "e"))) == ["[A][B] [C]", "[N], " * 50_000, ""]


def test_redact_takes_the_udfs_result_directly(spark, encoder):
    udf, frame = ner_udf(encoder("bert", "token")), spark.createDataFrame([(SENTENCES[2],)], "text string")
    expected = SENTENCES[2]
    for e in collected(frame.select(udf("text")))[0][::-1]:
        expected = f"{expected[: e['start']]}[{e['entity_group']}]{expected[e['end'] :]}"
    assert collected(frame.select(redact("text", udf("text")))) == [expected] != [SENTENCES[2]]


def test_show_entities_finds_its_columns_and_escapes_the_text(tagged):
    shown = show_entities(tagged, n=2)
    assert repr(shown) == "😀 <b>[Ann](PER)</b> & [Bo](PER) met in [Köln](<LOC>).\nNobody."
    page = shown._repr_html_()
    assert page.count("<mark") == 3
    assert "&lt;b&gt;<mark" in page
    assert "&lt;LOC&gt;" in page
    with pytest.raises(OptionError, match="Select it too"):
        show_entities(tagged.drop("body"))
