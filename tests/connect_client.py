"""A Spark Connect client, in a process of its own, for test_cluster."""

import json
import shutil
import sys

from pyspark.sql import SparkSession, functions
from pyspark.sql.pandas.types import from_arrow_type

import sparkinfer
from sparkinfer.spark.udf import arrow_type

model, tagger, folder = sys.argv[1:]
udf = sparkinfer.classification_udf(model, device="cpu", cache_dir=folder)
spark = SparkSession.builder.getOrCreate()
texts = spark.createDataFrame([("Good.",), ("Who wrote the letter?",)], "text string").coalesce(1)
texts.createOrReplaceTempView("texts")
spark.udf.register("classify", udf)
frames = {
    "select": texts.select(udf("text")),
    "sql": spark.sql("SELECT classify(text) FROM texts"),
    "with_inference": sparkinfer.with_inference(texts, "label", udf("text"), tasks_per_gpu=2).select("label"),
}
shutil.rmtree(folder)
found = {name: [row[0].asDict() for row in frame.collect()] for name, frame in frames.items()}
contacts = spark.createDataFrame([("Köln: a@b.io",)], "text string")
masks = [sparkinfer.redaction_udf(tagger)("text"), sparkinfer.redaction_udf()("text")]
found["masked"] = contacts.select(*masks, sparkinfer.redact("text", sparkinfer.ner_udf(tagger)("text"))).first()
found["each"] = [item.asDict() for item in texts.select(sparkinfer.each(udf)(functions.array("text"))).first()[0]]
stage = sparkinfer.ml.InferenceTransformer(sparkinfer.embedding_udf(tagger, dimensions=4), asVector=True)
found["vector_size"] = stage.transform(contacts).first().result.size
balanced = sparkinfer.rebalance(spark.range(0, 1000, 1, 1))
found["partitions"] = balanced.select(functions.spark_partition_id()).distinct().count()
found["engine_type"] = from_arrow_type(arrow_type("a int")).simpleString()
try:
    sparkinfer.metrics(udf)
except sparkinfer.SparkInferError as error:
    found["metrics"] = str(error)
print(json.dumps(found))
