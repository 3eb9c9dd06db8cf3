"""A language model over a table, through Spark: its columns in and out, SQL, saving, and the command."""

import json
from datetime import date, datetime
from decimal import Decimal

import mlflow
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkinfer import OptionError, generation_udf, metrics, with_inference
from sparkinfer.cli.main import main
from sparkinfer.ml import InferenceTransformer
from sparkinfer.mlflow import log_model
from sparkinfer.runner import saving
from sparkinfer.runner.runner import Placement, Runner
from sparkinfer.spark.prompt_columns import cast_to_string
from sparkinfer.tasks.prompts import Conversation
from tests.helpers import collected
from tests.test_answers import CHOICES, Stay
from tests.test_prompts import chat_model, messages

pytestmark = pytest.mark.versions

ROWS = [("Good.", 3), ("Who?", None), ("The shop", 12)]
AS_TEXT = [["Good.", "Who?", "The shop"], ["3", None, "12"]]


@pytest.fixture(scope="module")
def model(encoder, tmp_path_factory):
    return chat_model(encoder, tmp_path_factory.mktemp("tables"), max_position_embeddings=512)


@pytest.fixture(scope="module")
def table(spark):
    return spark.createDataFrame(ROWS, "body string, count int").coalesce(1)


def without_spark(udf, *columns):
    return Runner(udf.job, Placement()).run(*columns).to_pylist()


def test_swapped_columns_and_a_misspelt_schema_are_refused(spark, model):
    with pytest.raises(OptionError, match=r"in the order \(body, count\)"):
        generation_udf(model, template="{body} x{count}")("count", "body")
    with pytest.raises(OptionError, match=r'(?i)session: .*"str"'):
        generation_udf(model, schema="city str, nights int")
    with pytest.raises(OptionError, match="as a dict"):
        generation_udf(model, schema='{"type": "object"}')


def test_fields_of_any_type_are_read_as_spark_casts_them_from_python_and_from_sql(spark, model, table):
    udf = generation_udf(model, system="Sort.", template="{body} x{count}", choices=CHOICES, usage=True)
    expected = without_spark(udf, *AS_TEXT)
    spark.udf.register("topic", udf)
    assert collected(table.select(udf("body", "count"))) == expected
    assert metrics(udf).output_tokens == sum(row["output_tokens"] or 0 for row in expected)
    assert metrics(udf).prefix_tokens_saved > 10
    assert collected(table.selectExpr("topic(body, count)")) == expected


def test_a_call_from_sql_casts_as_spark_does(spark):
    values = {
        "1.0D": 1.0,
        "1.5E10D": 1.5e10,
        "-2E-4D": -2e-4,
        "0.1F": pa.scalar(0.1, pa.float32()),
        "double('nan')": float("nan"),
        "true": True,
        "1.50BD": Decimal("1.50"),
        "date'2031-05-03'": date(2031, 5, 3),
        "timestamp'2031-05-03 10:00:00'": datetime(2031, 5, 3, 10),
        "timestamp'2031-05-03 10:00:00.05'": datetime(2031, 5, 3, 10, 0, 0, 50000),
        "array('a', null)": ["a", None],
        "struct(1, array(2))": {"a": 1, "b": [2]},
        "map('a', 1)": pa.scalar([("a", 1)], pa.map_(pa.string(), pa.int32())),
    }
    expected = spark.range(1).selectExpr(*(f"cast({literal} as string)" for literal in values)).first()
    assert [cast_to_string(pa.array([value]), False)[0].as_py() for value in values.values()] == list(expected)


def test_a_column_of_conversations(spark, model):
    udf = generation_udf(model, max_new_tokens=4, on_error="null")
    rows = [messages(system="Sort.", user="Hi"), None, [], messages(user="Good.", assistant=None), messages(user="é")]
    frame = spark.createDataFrame(zip(rows), "chat array<struct<role string, content string>>").coalesce(1)
    expected = without_spark(udf, [None if row is None else Conversation.of(row) for row in rows])
    assert expected[1:4] == [None, "", None] and expected[4:] == without_spark(udf, ["é"])
    spark.udf.register("reply", udf)
    assert collected(frame.select(udf("chat"))) == collected(frame.selectExpr("reply(chat)")) == expected
    assert collected(spark.range(1).select(udf(F.lit("é")))) == expected[4:]


def test_a_schema_gives_a_column_of_its_own_types(model, table):
    inner = "struct<on: date not null, ok: boolean>"
    udf = generation_udf(
        model,
        template="{body}{count}",
        schema=f"small tinyint not null, big bigint not null, price decimal(4,2) not null, stay {inner} not null",
        max_new_tokens=400,
        on_error="report",
    )
    frame = table.select(udf("body", "count").alias("facts"))
    assert frame.schema["facts"].dataType["result"].dataType.simpleString() == (
        "struct<small:tinyint,big:bigint,price:decimal(4,2),stay:struct<on:date,ok:boolean>>"
    )
    rows, expected = collected(frame), without_spark(udf, *AS_TEXT)
    assert [row["error"] for row in rows] == [None] * 3
    assert rows == expected


def test_a_time_keeps_its_instant_and_one_out_of_range_fails_its_row(spark, model):
    def time_of(text):
        schema = {"properties": {"at": {"type": "string", "format": "date-time", "const": text}}, "required": ["at"]}
        return generation_udf(model, schema=schema, on_error="null")(F.lit("a")).at.cast("long")

    row = spark.range(1).select(time_of("1970-01-01T03:00:00+02:00"), time_of("8888-01-01T00:00:00Z")).first()
    assert list(row) == [3600, None]


@pytest.mark.parametrize(
    ("schema", "message"),
    [("a map<string, int>", "cannot be made to write"), ("int", "an object with properties"), (3, "must be DDL")],
)
def test_a_type_that_cannot_be_written_is_refused(spark, model, schema, message):
    with pytest.raises(OptionError, match=message):
        generation_udf(model, schema=schema)


def test_with_a_seed_each_partition_draws_apart_and_the_same_again(spark, model):
    udf = generation_udf(model, do_sample=True, seed=3, max_new_tokens=8)
    frame = spark.range(0, 6, 1, 2).select(udf(F.lit("Good.")).alias("text"))
    first = collected(frame)
    assert len(set(first)) == 6
    assert collected(frame.where(F.col("text") != first[0])) == first[1:]
    assert collected(with_inference(spark.range(0, 6, 1, 2), "text", udf(F.lit("Good."))).select("text")) == first


@pytest.mark.parametrize("schema", [Stay, T.StructType([T.StructField("ok", T.BooleanType(), False)])])
def test_a_class_or_a_struct_type_is_saved_as_json(model, tmp_path, schema):
    udf = generation_udf(model, template="{a}{b}", schema=schema, chat_options={"mood": "calm"}, max_new_tokens=200)
    saving.save(udf.job, tmp_path, always_weights=True)
    loaded = saving.load(tmp_path)
    assert loaded.arguments == udf.job.arguments
    assert Runner(loaded, Placement()).run(*AS_TEXT).to_pylist() == without_spark(udf, *AS_TEXT)


def test_a_stage_keeps_its_prompt_and_its_choices(model, table, tmp_path):
    udf = generation_udf(model, system="Sort.", template="{body} x{count}", choices=tuple(CHOICES))
    InferenceTransformer(udf, inputCols=["body", "count"]).save(str(tmp_path / "stage"))
    frame = InferenceTransformer.load(str(tmp_path / "stage")).transform(table)
    assert collected(frame.select("result")) == without_spark(udf, *AS_TEXT)


def test_a_logged_model_takes_its_fields_by_name_or_conversations(store, model):
    udf = generation_udf(model, template="{body} x{count}", do_sample=True, seed=1, stop="e", max_new_tokens=8)
    logged = mlflow.pyfunc.load_model(log_model(udf, "fields").model_uri)
    frame = pd.DataFrame(ROWS, columns=["body", "count"])[["count", "body"]]
    for _ in range(2):
        assert list(logged.predict(frame)["result"]) == without_spark(udf, *AS_TEXT)

    udf, conversation = generation_udf(model, max_new_tokens=4), messages(system="Sort.", user="Hi")
    logged = mlflow.pyfunc.load_model(log_model(udf, "chat", conversations=True).model_uri)
    replies = logged.predict(pd.DataFrame({"messages": [conversation]}))["result"]
    assert list(replies) == without_spark(udf, [Conversation.of(conversation)])


def test_a_logged_models_seeded_rows_go_on_from_batch_to_batch(spark, store, model):
    udf = generation_udf(model, template="{body}{count}", do_sample=True, seed=1, max_new_tokens=8)
    logged = mlflow.pyfunc.spark_udf(spark, log_model(udf, "seeded").model_uri, env_manager="local")
    frame = spark.range(0, 4, 1, 1).select(F.lit("Good.").alias("body"), F.lit(3).alias("count"))
    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", 2)
    try:
        drawn = collected(frame.select(logged("body", "count").result))
    finally:
        spark.conf.unset("spark.sql.execution.arrow.maxRecordsPerBatch")
    assert len(set(drawn)) == 4 and drawn == collected(frame.select(udf("body", "count")))


def test_the_command_fills_the_template_from_the_columns(spark, model, tmp_path, capsys):
    file = tmp_path / "tickets.jsonl"
    file.write_text("\n".join(json.dumps({"body": body, "count": count}) for body, count in ROWS))
    template, schema = "{count}: {body}", "ok boolean not null, n tinyint"
    arguments = ["generate", str(file), "--model", str(model), "--schema", schema, "--template"]
    assert main([*arguments, template]) == 0
    rows = [json.loads(line)["generated"] for line in capsys.readouterr().out.splitlines()]
    assert rows == without_spark(generation_udf(model, template=template, schema=schema), ["3", "", "12"], AS_TEXT[0])
    assert main([*arguments, "{body}{subject}"]) != 0
    assert "has no column 'subject'" in capsys.readouterr().err
