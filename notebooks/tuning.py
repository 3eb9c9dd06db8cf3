# Databricks notebook source
# MAGIC %md
# MAGIC # Tuning
# MAGIC Measures the batch size, the partitions, GPU sharing and the cache, on your rows and your cluster.
# MAGIC Name a table with tens of thousands of distinct texts: repeats are computed once, and on a few rows
# MAGIC Spark's fixed costs hide every difference.
# MAGIC
# MAGIC Use dedicated compute with a GPU ML runtime, 16.4 LTS or later, and put your wheel's path in the next
# MAGIC cell: see `docs/databricks.md`. This notebook is tested on local Spark, and has not run on Databricks.

# COMMAND ----------

# MAGIC %pip install --no-deps /Volumes/main/default/sparkinfer/sparkinfer-0.1.0-py3-none-any.whl
# MAGIC %pip install --no-deps "ctranslate2>=4.6" "sentencex>=1.0"
# MAGIC %pip install "jinja2>=3.1.6" "langcodes>=3.4" "linkify-it-py>=2.0" "llguidance>=1.9" "markdown-it-py>=2.2"
# MAGIC %pip install "numba>=0.59" "phonenumbers>=8.13" "python-stdnum>=1.19"

# COMMAND ----------

# MAGIC %restart_python

# COMMAND ----------

import os
import time

from pyspark.sql import functions as F

from sparkinfer import classification_udf, metrics, rebalance, with_inference

dbutils.widgets.text("model", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
dbutils.widgets.text("rows", "50000")
dbutils.widgets.text("batch_sizes", "1,8,64,512")
dbutils.widgets.text("tasks_per_gpu", "1,2,4")
dbutils.widgets.text("table", "samples.bakehouse.media_customer_reviews")
dbutils.widgets.text("column", "review")
dbutils.widgets.text("device", "0", "device (-1 for the CPU)")
dbutils.widgets.text("cache", "/Volumes/main/default/sparkinfer/cache")
get = dbutils.widgets.get

# COMMAND ----------

os.environ["TRANSFORMERS_CACHE"] = get("cache")
device = int(get("device"))
texts = spark.table(get("table")).select(F.col(get("column")).alias("text"))

# COMMAND ----------

# MAGIC %md
# MAGIC ## The cache
# MAGIC The first call downloads the model and prepares it. Later ones, from any cluster with the same
# MAGIC `TRANSFORMERS_CACHE`, find it ready. Each node copies it to its own disk once. With `revision=` set to
# MAGIC a commit, a warm call makes no request to the Hub.

# COMMAND ----------

for call in ("first", "second"):
    began = time.perf_counter()
    classification_udf(get("model"), device=device)
    print(f"The {call} call took {time.perf_counter() - began:.1f} s")

# COMMAND ----------

# MAGIC %md
# MAGIC ## A fair measure
# MAGIC The rows are held in memory and the results thrown away, so that only the model is timed. Each setting
# MAGIC runs twice and the second run counts, since the first starts the workers and loads the model.

# COMMAND ----------

sample = rebalance(texts.limit(int(get("rows")))).cache()
count = sample.count()


def measure(setting, rows=sample, tasks_per_gpu=None, **options):
    for _ in range(2):
        classify = classification_udf(get("model"), device=device, **options)
        labelled = with_inference(rows, "label", classify("text"), tasks_per_gpu=tasks_per_gpu)
        began = time.perf_counter()
        labelled.write.format("noop").mode("overwrite").save()
        seconds = time.perf_counter() - began
    figures = metrics(classify).numbers()
    return setting, count / seconds, figures["batches"], figures["batch_ms_mean"], figures["peak_gpu_mb"]


def compare(measures):
    columns = "setting string, rows_a_second double, batches long, batch_ms double, peak_gpu_mb double"
    display(spark.createDataFrame(measures, columns))


# COMMAND ----------

# MAGIC %md
# MAGIC ## Batch size
# MAGIC By default, rows are sorted by length and a batch is filled up to a number of tokens. `batch_size`
# MAGIC only caps its rows: set it to bound a batch's latency or memory.

# COMMAND ----------

sizes = [None, *map(int, get("batch_sizes").split(","))]
compare([measure(f"batch_size={size}", batch_size=size) for size in sizes])

# COMMAND ----------

# MAGIC %md
# MAGIC ## Partitions
# MAGIC A partition is one task, on one GPU. A small table is often a single partition, and leaves the other
# MAGIC GPUs idle. `rebalance` then makes three for each task that the cluster can run at once.

# COMMAND ----------

compare([measure("one partition", sample.coalesce(1)), measure("rebalance")])

# COMMAND ----------

# MAGIC %md
# MAGIC ## GPU sharing
# MAGIC One core may tokenize more slowly than a GPU computes, so several tasks on a GPU can be faster than one.
# MAGIC Each holds its own copy of the model: watch `peak_gpu_mb`.
# MAGIC
# MAGIC `tasks_per_gpu` needs Spark 4 (runtime 17.3 or later) and a cluster with workers. Elsewhere it warns
# MAGIC and changes nothing: put `spark.task.resource.gpu.amount 0.25` in the cluster's Spark config instead.

# COMMAND ----------

shares = [int(share) for share in get("tasks_per_gpu").split(",")]
# rebalance counts the tasks that the cluster's own settings allow, and sharing runs more.
spread = sample.repartition(sample.rdd.getNumPartitions() * max(shares))
compare([measure(f"tasks_per_gpu={share}", spread, tasks_per_gpu=share) for share in shares])

# COMMAND ----------

sample.unpersist()
