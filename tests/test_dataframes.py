"""The functions that take DataFrames and columns."""

import mlflow
import pytest
from pyspark.sql import functions as F

from sparkinfer import OptionError, chunk_udf, metrics, ner_udf, rebalance, redact, show_entities, with_inference
from sparkinfer.mlflow import log_model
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


def test_redact_counts_code_points_and_keeps_every_other_character(spark):
    row = ("\ufeff😀 Zoë\ufeff é", [("Zoë", "PER", 3, 6)])
    frame = spark.createDataFrame(
        [row], "t string, e array<struct<word string, entity_group string, start int, end int>>"
    )
    assert collected(frame.select(redact("t", "e"))) == ["\ufeff😀 [PER]\ufeff é"]


def test_redact_takes_the_udfs_result_directly(spark, encoder):
    udf, frame = ner_udf(encoder("bert", "token")), spark.createDataFrame([(SENTENCES[2],)], "text string")
    expected = SENTENCES[2]
    for e in collected(frame.select(udf("text")))[0][::-1]:
        expected = f"{expected[: e['start']]}[{e['entity_group']}]{expected[e['end'] :]}"
    assert collected(frame.select(redact("text", udf("text")))) == [expected] != [SENTENCES[2]]


@pytest.mark.parametrize("labels", [["per"], "PER,LOC", ["PERSON"], ["B-PER"], ("Per",)])
def test_redact_reads_labels_in_any_spelling(spark, labels):
    found = [("Ann", "B-PER", 1.0, 0, 3), ("Bo", "per", 1.0, 4, 6), ("IBM", "ORG", 1.0, 7, 10)]
    frame = spark.createDataFrame([("Ann Bo IBM", found)], f"t string, e {ENTITIES}")
    assert collected(frame.select(redact("t", "e", labels))) == ["[B-PER] [per] IBM"]


@pytest.mark.usefixtures("spark")
def test_redact_refuses_what_it_can_tell_would_mask_nothing(encoder):
    model = encoder("bert", "token")
    for entities, labels, message in [
        (ner_udf(model)("text"), ["PERSON"], "Did you mean 'PER'"),
        (ner_udf(model, "none", ignore_labels=["O", "LOC"])("text"), "per,loc", "No entity is labelled 'LOC'"),
        (chunk_udf(model)("text"), None, "takes the result of ner_udf"),
        ("stored", [], "nothing would be masked"),
    ]:
        with pytest.raises(OptionError, match=message):
            redact("text", entities, labels)


def test_redact_is_null_where_the_entities_are_not_those_of_the_whole_text(spark, encoder):
    model, short = encoder("bert", "token"), SENTENCES[2]
    frame = spark.createDataFrame([(short,), (f"  {short}",), (" ".join(SENTENCES),)], "text string")
    udf = ner_udf(model)
    stored = frame.select(
        "text",
        udf("text").alias("whole"),
        udf(F.trim("text")).alias("trimmed"),
        ner_udf(model, long_text="truncate")("text").alias("cut"),
        ner_udf(model, long_text="truncate", on_error="report")("text").alias("reported_cut"),
        ner_udf(model, long_text="error", on_error="report")("text").alias("failed"),
    ).localCheckpoint()
    columns = [*stored.columns[1:], "reported_cut.result", "failed.result", udf(F.substring("text", 1, len(short)))]
    masked = stored.select(*(redact("text", column) for column in columns))
    assert set(masked.columns) == {"redacted"}
    whole, trimmed, *long_ones_lost, of_a_part = zip(*masked.collect(), strict=True)
    assert all("[" in text for text in whole)
    assert trimmed == (whole[0], None, whole[2])
    assert long_ones_lost == [(*whole[:2], None)] * 5
    assert of_a_part == (whole[0], None, None)


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize("on_error", ["null", "report"])
def test_redact_is_null_for_a_row_that_failed_in_mlflows_spark_udf(spark, encoder, on_error):
    udf = ner_udf(encoder("bert", "token"), long_text="error", on_error=on_error)
    tag = mlflow.pyfunc.spark_udf(spark, log_model(udf, f"tagger-{on_error}").model_uri)
    frame = spark.createDataFrame([(SENTENCES[2],), (" ".join(SENTENCES),), ("",)], "text string")
    tagged = frame.withColumn("found", tag("text")["result"]).localCheckpoint()
    short, *rest = collected(tagged.select(redact("text", "found")))
    assert "[" in short
    assert rest == [None, ""]
    assert repr(show_entities(tagged)).splitlines()[1].endswith(" (no result)")


def test_show_entities_finds_its_columns_and_escapes_the_text(tagged):
    shown = show_entities(tagged, n=2)
    assert repr(shown) == "😀 <b>[Ann](PER)</b> & [Bo](PER) met in [Köln](<LOC>).\nNobody."
    page = shown._repr_html_()
    assert page.count("<mark") == 3
    assert "&lt;b&gt;<mark" in page
    assert "&lt;LOC&gt;" in page
    with pytest.raises(OptionError, match="Select it too"):
        show_entities(tagged.drop("body"))
