"""each(udf): a UDF on the elements of an array."""

import hashlib
import io

import mlflow
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyspark.sql import functions

import sparkinfer
from sparkinfer import OptionError, RowError, each, metrics, with_inference
from sparkinfer.ml import InferenceTransformer
from sparkinfer.mlflow import log_model
from sparkinfer.runner import elements
from sparkinfer.runner.elements import Elementwise, array_type
from sparkinfer.spark.udf import _to_pandas
from tests import tiny
from tests.helpers import collected
from tests.test_saving import results, rounded

LONG = "shop " * 100
A, B, C = tiny.SENTENCES[:3]
ARRAYS = [[A, B], None, [], [None, C, " ", A], [LONG]]


def frame_of(spark, arrays, kind="array<string>"):
    return spark.createDataFrame([(array,) for array in arrays], f"chunks {kind}").coalesce(1)


def one_by_one(udf, arrays=ARRAYS):
    return rounded(array and results(udf, array) for array in arrays)


def arrays_of(values):
    return st.none() | st.lists(values, max_size=9)


@given(st.lists(arrays_of(arrays_of(st.none() | st.integers(0, 99))), min_size=1, max_size=6))
def test_results_keep_the_arrays_shape_and_are_computed_in_bounded_pieces(rows):
    def negate(values):
        assert 0 < len(values) <= 4
        if 13 in values.to_pylist():
            error = RowError("Unlucky.")
            error.position = values.to_pylist().index(13)
            raise error
        return pc.negate(values)

    def negated(value):
        return list(map(negated, value)) if isinstance(value, list) else value and -value

    unlucky = [(i, a.index(13)) for row in rows for i, a in enumerate(row or []) if 13 in (a or [])]
    column = pa.array([[[7]], *rows], array_type(pa.int64(), 2))[1:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(elements, "ELEMENTS_AT_ONCE", 2)
        parts = Elementwise(negate, pa.int64()).results(column, 2)
        if unlucky:
            with pytest.raises(RowError, match=r"Element \[{}\]\[{}\] ".format(*unlucky[0])):
                list(parts)
        else:
            assert pa.concat_arrays(list(parts)).to_pylist() == negated(rows)


def test_large_elements_are_read_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(elements, "BYTES_AT_ONCE", 2500)
    counts = []
    sizes = Elementwise(lambda files: counts.append(len(files)) or pc.binary_length(files), pa.int32())
    (found,) = sizes.results(pa.array([[b"x" * 1000] * 7 + [b"x" * 9000]]), 1)
    assert (found.to_pylist(), max(counts)) == ([[1000] * 7 + [9000]], 2)


def test_every_kind_of_result_equals_the_plain_udfs(spark, encoder):
    udfs = [
        sparkinfer.embedding_udf(encoder("bert", "embedding"), long_text="error", on_error="null"),
        sparkinfer.classification_udf(encoder("bert", "sequence"), top_k=2),
        sparkinfer.ner_udf(encoder("bert", "token"), long_text="error", on_error="report"),
        sparkinfer.redaction_udf(),
    ]
    rows = frame_of(spark, ARRAYS).select(*(each(udf)("chunks").alias(f"c{i}") for i, udf in enumerate(udfs))).collect()
    for i, udf in enumerate(udfs):
        assert [row.asDict(recursive=True)[f"c{i}"] for row in rows] == one_by_one(udf)
    counts = metrics(udfs[0])
    assert (counts.rows, counts.nulls, counts.failures, counts.batches) == (7, 1, 1, 1)


def test_an_array_of_files_goes_through(spark, tmp_path):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=16, patch_size=8, **shape)
    tiny.randomize(transformers.ViTForImageClassification(config)).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path)
    files = [io.BytesIO(), io.BytesIO()]
    for file, colour in zip(files, ("red", "blue"), strict=True):
        Image.new("RGB", (20, 20), colour).save(file, "PNG")
    arrays = [[files[0].getvalue(), b"no image"], [], [None, files[1].getvalue()]]
    udf = sparkinfer.pipeline_udf("image-classification", tmp_path, on_error="null")
    assert collected(frame_of(spark, arrays, "array<binary>").select(each(udf)("chunks"))) == one_by_one(udf, arrays)


def test_it_runs_from_sql_in_a_stream_nested_and_on_many_elements(spark, encoder, tmp_path):
    udf = sparkinfer.embedding_udf(encoder("bert", "embedding"), dimensions=2)
    spark.udf.register("embed_each", each(udf))
    frame = frame_of(spark, ARRAYS)
    assert collected(frame.selectExpr("embed_each(chunks)")) == one_by_one(udf)
    nested = frame_of(spark, [ARRAYS, None], "array<array<string>>")
    assert collected(nested.select(each(each(udf))("chunks"))) == [one_by_one(udf), None]

    frame.write.parquet(f"{tmp_path}/in")
    stream = spark.readStream.schema(frame.schema).parquet(f"{tmp_path}/in")
    writer = with_inference(stream, "vectors", each(udf)("chunks")).writeStream.trigger(availableNow=True)
    writer.start(f"{tmp_path}/out", format="parquet", checkpointLocation=f"{tmp_path}/state").awaitTermination()
    assert collected(spark.read.parquet(f"{tmp_path}/out").select("vectors")) == one_by_one(udf)

    # One Spark batch, whose results come in several parts.
    repeated = functions.array_repeat(functions.lit(A), (functions.col("id") * 7000).cast("int"))
    sizes = spark.range(0, 4, 1, 1).select(functions.size(each(udf)(repeated)))
    assert collected(sizes) == [0, 7000, 14000, 21000]


def test_an_error_names_the_element_and_finds_its_row(spark, encoder):
    udf = each(sparkinfer.embedding_udf(encoder("bert", "embedding"), long_text="error"))
    frame = frame_of(spark, [[A], [A, B, LONG]])
    with pytest.raises(Exception, match=r"Element \[2\] of a row's array failed\. The text has") as raised:
        frame.select(udf("chunks")).collect()
    advice = f"sha2(get(<the column passed>, 2), 256) LIKE '{hashlib.sha256(LONG.encode()).hexdigest()[:16]}%'"
    assert advice in str(raised.value)
    assert "shop" not in str(raised.value)
    assert collected(frame.where(advice.replace("<the column passed>", "chunks"))) == [[A, B, LONG]]


def test_text_that_is_not_utf8_fails_alone_and_other_types_are_refused(spark, encoder):
    udf = each(sparkinfer.redaction_udf(on_error="report"))
    (row,) = collected(spark.sql("SELECT array('a', cast(X'FF' AS string)) chunks").select(udf("chunks")))
    assert [(item["result"], item["error"]) for item in row] == [("a", None), (None, "The text is not valid UTF-8.")]
    with pytest.raises(Exception, match=r"`chunks\[\]` is int"):
        frame_of(spark, [[1]], "array<int>").select(udf("chunks")).collect()
    with pytest.raises(Exception, match=r'reads an array|requires the "ARRAY" type'):
        frame_of(spark, ["a"], "string").select(udf("chunks")).collect()
    with pytest.raises(OptionError, match="one column of arrays"):
        udf("a", "b")
    with pytest.raises(OptionError, match=r"takes \(question, context\)"):
        each(sparkinfer.question_answering_udf(encoder("bert", "span")))
    with pytest.raises(OptionError, match="before calling it"):
        each(udf("chunks"))
    with pytest.raises(OptionError, match=r"each\(redaction_udf"):
        sparkinfer.redact("chunks", each(sparkinfer.ner_udf(encoder("bert", "token")))("chunks"))


def test_it_is_saved_with_a_stage(spark, encoder, tmp_path):
    udf = sparkinfer.embedding_udf(encoder("bert", "embedding"), dimensions=4, normalize=True, pooling="cls")
    InferenceTransformer(each(udf), "chunks").save(f"{tmp_path}/stage")
    loaded = InferenceTransformer.load(f"{tmp_path}/stage")
    assert collected(loaded.transform(frame_of(spark, ARRAYS)).select("result")) == one_by_one(udf)


@pytest.mark.parametrize("task", ["embedding", "ner"])
def test_it_is_logged_to_mlflow(spark, store, encoder, task):
    model = encoder("bert", "token" if task == "ner" else "embedding")
    udf = getattr(sparkinfer, f"{task}_udf")(model, long_text="error", on_error="null")
    uri = log_model(each(udf), f"each_{task}").model_uri
    assert list(mlflow.pyfunc.load_model(uri).predict(pd.DataFrame({"text": ARRAYS}))["result"]) == one_by_one(udf)
    rows = collected(frame_of(spark, ARRAYS).select(mlflow.pyfunc.spark_udf(spark, uri)("chunks")["result"]))
    assert rows[:3] == [one_by_one(udf)[0], [], []]
    assert rows[3][1::2] == one_by_one(udf)[3][1::2]
    failed = [dict.fromkeys(field.name for field in udf.returnType.elementType)] if task == "ner" else None
    assert rows[4] == [failed]


def test_whole_numbers_beside_a_null_survive_the_pandas_path():
    numbers = pa.array([[2**60 + 1, None], None, []])
    assert pa.Array.from_pandas(_to_pandas(numbers), type=numbers.type) == numbers
