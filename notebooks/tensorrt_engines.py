# Databricks notebook source
# MAGIC %md
# MAGIC # TensorRT
# MAGIC Runs a classifier on TensorRT, first from its name and then from an engine file, and compares it with
# MAGIC the default backend. With the widget `backend` at `onnx`, the same cells run on ONNX Runtime, which is
# MAGIC how they are tested.
# MAGIC
# MAGIC Use dedicated compute with a GPU ML runtime, 16.4 LTS or later, and put your wheel's path in the next
# MAGIC cell: see `docs/databricks.md`. This notebook is tested on local Spark, and has not run on Databricks.

# COMMAND ----------

# MAGIC %pip install --no-deps /Volumes/main/default/sparkinfer/sparkinfer-0.1.0-py3-none-any.whl
# MAGIC %pip install --no-deps "ctranslate2>=4.6" "sentencex>=1.0"
# MAGIC %pip install "jinja2>=3.1.6" "langcodes>=3.4" "linkify-it-py>=2.0" "llguidance>=1.9" "markdown-it-py>=2.2"
# MAGIC %pip install "numba>=0.59" "phonenumbers>=8.13" "python-stdnum>=1.19"
# MAGIC %pip install "onnx==1.17.*" onnxruntime "cuda-bindings==12.*" "tensorrt-cu12>=10.8"

# COMMAND ----------

# MAGIC %restart_python

# COMMAND ----------

import os

from pyspark.sql import functions as F

from sparkinfer import build_engine, classification_udf, export_onnx, metrics, rebalance, with_inference

dbutils.widgets.text("model", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
dbutils.widgets.dropdown("backend", "tensorrt", ["tensorrt", "onnx"])
dbutils.widgets.text("engine_folder", "/Volumes/main/default/sparkinfer/engines")
dbutils.widgets.text("table", "samples.bakehouse.media_customer_reviews")
dbutils.widgets.text("column", "review")
dbutils.widgets.text("device", "0", "device (-1 for the CPU)")
dbutils.widgets.text("cache", "/Volumes/main/default/sparkinfer/cache")
get = dbutils.widgets.get

# COMMAND ----------

os.environ["TRANSFORMERS_CACHE"] = get("cache")
device = int(get("device"))
texts = spark.table(get("table")).select(F.col(get("column")).alias("text"))
model, backend = get("model"), get("backend")

# COMMAND ----------

# MAGIC %md
# MAGIC ## From a model's name
# MAGIC The driver exports the model to ONNX. Each node builds an engine for its own GPU at the first row,
# MAGIC which can take minutes, checks it against the model, and keeps it.

# COMMAND ----------

by_name = classification_udf(model, backend=backend, device=device)
display(with_inference(rebalance(texts), "sentiment", by_name("text")))

# COMMAND ----------

# MAGIC %md
# MAGIC ## From a file
# MAGIC An engine that is built ahead of time spares every new node that wait. It runs only on the model of
# MAGIC GPU and the version of TensorRT that built it, so this cell needs a driver of the workers' node type.
# MAGIC An engine from `trtexec` is passed in the same way. An engine is executable code: keep it where only
# MAGIC you can write.

# COMMAND ----------

if backend == "tensorrt":
    engine = build_engine(model, f"{get('engine_folder')}/sentiment.trt")
else:
    engine = export_onnx(model, f"{get('engine_folder')}/sentiment.onnx")
from_file = classification_udf(model, engine=engine, device=device)

# COMMAND ----------

# MAGIC %md
# MAGIC ## Compare with the default backend
# MAGIC On a GPU both compute in half precision, so the scores differ a little.

# COMMAND ----------

default = classification_udf(model, device=device)
both = with_inference(rebalance(texts), "engine", from_file("text"))
both = with_inference(both, "default", default("text"))
agreement = both.agg(
    F.avg((F.col("engine.label") == F.col("default.label")).cast("int")).alias("same_label"),
    F.max(F.abs(F.col("engine.score") - F.col("default.score"))).alias("largest_score_gap"),
).first()
print(agreement)

for udf in (from_file, default):
    counts = metrics(udf)
    print(f"{udf.model_info['backend']}: {counts.rows} rows, {counts.batch_seconds:.3f} s in the model")
