# Databricks notebook source
# MAGIC %md
# MAGIC # Translation and named entities
# MAGIC Translates a column, finds the names in it, and saves both to a table.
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

from pyspark.sql import functions as F

from sparkinfer import metrics, ner_udf, rebalance, redact, show_entities, translation_udf, with_inference

dbutils.widgets.text("translation_model", "google-t5/t5-base")
dbutils.widgets.text("target_lang", "fr")
dbutils.widgets.text("ner_model", "dslim/bert-base-NER")
dbutils.widgets.text("output_table", "main.default.sparkinfer_reviews", "output_table (overwritten)")
dbutils.widgets.text("table", "samples.bakehouse.media_customer_reviews")
dbutils.widgets.text("column", "review")
dbutils.widgets.text("device", "0", "device (-1 for the CPU)")
dbutils.widgets.text("cache", "/dbfs/hugging_face_transformers_cache")
get = dbutils.widgets.get

# COMMAND ----------

# MAGIC %md
# MAGIC ## The cache and the device
# MAGIC With `TRANSFORMERS_CACHE` on DBFS, a model is downloaded once and outlives the cluster. Where the DBFS
# MAGIC root is turned off, name a folder under `/Volumes`.
# MAGIC
# MAGIC `device=0` is the first GPU that Spark gave the task, so tasks on a node of several GPUs use them all.

# COMMAND ----------

os.environ["TRANSFORMERS_CACHE"] = get("cache")
device = int(get("device"))
texts = spark.table(get("table")).select(F.col(get("column")).alias("text"))

translate = translation_udf(get("translation_model"), source_lang="en", target_lang=get("target_lang"), device=device)
entities = ner_udf(get("ner_model"), device=device)

# COMMAND ----------

# MAGIC %md
# MAGIC ## Run both models
# MAGIC `rebalance` spreads a small table over the cluster. `with_inference` is `withColumn` that runs the
# MAGIC model once a row, whatever filters follow. Spark computes a DataFrame again for each action, so save
# MAGIC it before exploring it.

# COMMAND ----------

translated = with_inference(rebalance(texts), "translation", translate("text"))
tagged = with_inference(translated, "entities", entities("text"))
tagged.write.mode("overwrite").saveAsTable(get("output_table"))

results = spark.table(get("output_table"))
display(results)

# COMMAND ----------

# MAGIC %md
# MAGIC ## Look at the entities

# COMMAND ----------

show_entities(results, n=5)

# COMMAND ----------

found = results.select(F.inline("entities"))
display(found.groupBy("entity_group", "word").count().orderBy(F.desc("count")))

# COMMAND ----------

# MAGIC %md
# MAGIC ## Mask people's names

# COMMAND ----------

display(results.select(redact("text", "entities", labels=["PER"]).alias("masked")))

# COMMAND ----------

# MAGIC %md
# MAGIC ## What ran
# MAGIC `cuts` counts the rows that lost some input or output, and `unknown_tokens` what the model could not
# MAGIC read.

# COMMAND ----------

metrics(translate)
