"""InferenceTransformer(asVector=True) before Spark ML's estimators."""

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.clustering import KMeans
from pyspark.ml.feature import VectorAssembler

from sparkinfer import OptionError, classification_udf, each, embedding_udf, metrics
from sparkinfer.ml import InferenceTransformer
from tests.helpers import collected
from tests.test_saving import results
from tests.tiny import SENTENCES

TEXTS = SENTENCES[:2] * 3


@pytest.fixture
def frame(spark):
    rows = [(text, float(i % 2)) for i, text in enumerate([*TEXTS, None, " "])]
    return spark.createDataFrame(rows, "text string, label double").coalesce(1)


@pytest.fixture
def embed(encoder):
    return embedding_udf(encoder("bert", "embedding"), dimensions=8, normalize=True)


def test_kmeans_and_a_logistic_regression_fit_without_the_blank_rows_and_are_saved(frame, embed, tmp_path):
    stages = [
        InferenceTransformer(embed, outputCol="features", asVector=True, handleInvalid="skip"),
        KMeans(k=2, seed=0, maxIter=3, distanceMeasure="cosine", predictionCol="cluster"),
        LogisticRegression(maxIter=3),
    ]
    Pipeline(stages=stages).fit(frame).save(f"{tmp_path}/model")
    rows = PipelineModel.load(f"{tmp_path}/model").transform(frame).collect()
    assert [row.text for row in rows] == TEXTS
    np.testing.assert_allclose([row.features.toArray() for row in rows], results(embed, TEXTS), atol=1e-6)
    assert [row.cluster for row in rows] in ([0, 1] * 3, [1, 0] * 3)
    assert [row.prediction for row in rows] == [0, 1] * 3


def test_a_blank_row_gets_zeros_so_that_a_pipeline_fits_and_loses_no_row(frame, embed):
    stages = [InferenceTransformer(embed, outputCol="features", asVector=True), KMeans(k=3, seed=0, maxIter=2)]
    rows = Pipeline(stages=stages).fit(frame).transform(frame).collect()
    assert [row.text for row in rows] == [*TEXTS, None, " "]
    assert [round(row.features.norm(2), 5) for row in rows] == [1] * 6 + [0] * 2


def test_a_row_without_a_vector_may_be_kept_or_fail_the_job(frame, embed):
    stage = InferenceTransformer(embed, outputCol="my.vector", asVector=True, handleInvalid="keep")
    vectors = collected(stage.transform(frame).select("`my.vector`"))
    assert [vector and vector.size for vector in vectors] == [8] * 6 + [None] * 2
    assert metrics(embed).rows == 8
    with pytest.raises(Exception, match=r"has no vector.*handleInvalid='skip'"):
        stage.transform(frame, {stage.handleInvalid: "error"}).collect()


def test_the_size_is_known_without_running_the_model(spark, encoder):
    stream = spark.readStream.format("rate").load().selectExpr("string(value) text", "value")
    stage = InferenceTransformer(embedding_udf(encoder("distilbert", "embedding")), asVector=True)
    assembled = VectorAssembler(inputCols=["result", "value"], outputCol="all").transform(stage.transform(stream))
    assert assembled.schema["all"].metadata["ml_attr"]["num_attrs"] == 33


def test_a_udf_that_gives_no_vectors_is_refused(encoder, embed):
    for udf, message in [
        (classification_udf(encoder("bert", "sequence")), r"gives struct<label.*Pass embedding_udf"),
        (each(embed), "Explode the array"),
        (embedding_udf(encoder("bert", "embedding"), on_error="report"), "on_error='raise' or 'null'"),
    ]:
        with pytest.raises(OptionError, match=message):
            InferenceTransformer(udf, asVector=True)
    with pytest.raises(OptionError, match="handleInvalid must be 'zeros' or"):
        InferenceTransformer(embed, asVector=True, handleInvalid="drop")
