"""Images through Spark."""

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.errors import PySparkException

from sparkinfer import classification_udf, each, embedding_udf, pipeline_udf
from sparkinfer.backends.base import Placement
from sparkinfer.mlflow import log_model
from sparkinfer.runner.runner import Runner
from sparkinfer.spark import model_udf
from sparkinfer.tasks.classification import Classification
from tests.helpers import assert_same_labels, collected, run, runner
from tests.pictures import FILES, as_file, picture
from tests.test_saving import results


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number, content in enumerate(FILES):
        (folder / f"{number}.jpg").write_bytes(content)
    return str(folder)


def test_files_are_classified_and_other_columns_are_told_how_to_read_them(spark, vision_model, photos):
    udf, files = classification_udf(vision_model("ViT")), spark.read.format("binaryFile").load(photos).coalesce(1)
    ours = collected(files.sortWithinPartitions("path").select(udf("content")))
    assert_same_labels(ours, run(Classification, vision_model("ViT"), FILES))
    with pytest.raises(PySparkException, match=r"`path` is .*string.*format\('binaryFile'\)"):
        files.select(udf("path")).collect()
    with pytest.raises(PySparkException, match=r"format\('binaryFile'\).*The format 'image' will not do"):
        spark.read.format("image").load(photos).coalesce(1).select(udf("image")).collect()


def test_the_columns_type_chooses_the_tower(spark, vision_model):
    udf = embedding_udf(vision_model("CLIP", "Model"), normalize=True, dimensions=8)
    spark.udf.register("embed", udf)
    rows = spark.createDataFrame([(FILES[0], "The dogs."), (None, " ")], "photo binary, caption string").coalesce(1)
    rows = rows.selectExpr("embed(photo)", "embed(caption)", "array(caption) captions")
    (image, text, _, texts), empty = rows.withColumn("each", each(udf)("captions")).collect()
    np.testing.assert_allclose([image], Runner(udf.job, Placement()).run(FILES[:1]).to_pylist(), atol=1e-5)
    np.testing.assert_allclose(
        [text], Runner(udf.job.for_text(), Placement()).run(["The dogs."]).to_pylist(), atol=1e-5
    )
    np.testing.assert_allclose(texts, [text], atol=1e-5)
    assert np.linalg.norm([image, text], axis=1) == pytest.approx([1, 1])
    assert empty[:2] == (None, None)


def test_a_batch_of_large_files_is_read_in_parts(vision_model, monkeypatch):
    monkeypatch.setattr(model_udf, "BYTES_AT_ONCE", len(FILES[0]) + 1)
    ours, files = runner(Classification, vision_model("ViT")), [FILES[0], None, FILES[1], FILES[2]]
    parts = [part.to_pylist() for part in model_udf.batch_results(ours, [pa.array(files)], ["content"])]
    assert list(map(len, parts)) == [3, 1]
    assert [row["label"] for part in parts for row in part] == ours.run(files).field("label").to_pylist()


def test_a_pipeline_reads_images_in_the_same_way(vision_model):
    model, dot = vision_model("ViT"), picture(size=(1, 1))
    clear = picture().convert("RGBA")
    clear.putalpha(0)
    files = [as_file(dot), as_file(clear)]
    ours = [row[0] for row in results(pipeline_udf("image-classification", model), files)]
    assert_same_labels(ours, run(Classification, model, files))


def test_a_logged_model_takes_images(store, vision_model):
    logged = log_model(classification_udf(vision_model("ResNet")), "resnet")
    ours = mlflow.pyfunc.load_model(logged.model_uri).predict(pd.DataFrame({"image": FILES}))["result"].tolist()
    assert_same_labels(ours, run(Classification, vision_model("ResNet"), FILES))
