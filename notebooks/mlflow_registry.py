# Databricks notebook source
# MAGIC %md
# MAGIC # MLflow
# MAGIC Registers a model with its options, runs it by its alias, and records what the run did.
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

import mlflow
from pyspark.sql import functions as F

from sparkinfer import classification_udf, metrics, rebalance, with_inference
from sparkinfer.mlflow import log_model

dbutils.widgets.text("model", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
dbutils.widgets.text("registry", "databricks-uc")
dbutils.widgets.text("registered_name", "main.default.sparkinfer_sentiment")
dbutils.widgets.text("output_table", "main.default.sparkinfer_sentiments", "output_table (overwritten)")
dbutils.widgets.text("table", "samples.bakehouse.media_customer_reviews")
dbutils.widgets.text("column", "review")
dbutils.widgets.text("device", "0", "device (-1 for the CPU)")
dbutils.widgets.text("cache", "/Volumes/main/default/sparkinfer/cache")
get = dbutils.widgets.get

# COMMAND ----------

os.environ["TRANSFORMERS_CACHE"] = get("cache")
device = int(get("device"))
texts = spark.table(get("table")).select(F.col(get("column")).alias("text"))
mlflow.set_registry_uri(get("registry"))

# COMMAND ----------

# MAGIC %md
# MAGIC ## Register
# MAGIC `log_model` saves the weights, the options, the signature and sparkinfer's code.

# COMMAND ----------

name = get("registered_name")
with mlflow.start_run(run_name="register"):
    logged = log_model(classification_udf(get("model"), top_k=2), "sentiment", registered_model_name=name)
mlflow.MlflowClient().set_registered_model_alias(name, "champion", logged.registered_model_version)

# COMMAND ----------

# MAGIC %md
# MAGIC ## Run it by its alias
# MAGIC The alias is resolved once, at this call, so moving it cannot change a job that is running. Models
# MAGIC that were logged with `mlflow.transformers` or `mlflow.sentence_transformers` are named in the same
# MAGIC way.

# COMMAND ----------

classify = classification_udf(f"models:/{name}@champion", top_k=2, device=device)

with mlflow.start_run(run_name="label") as run:
    labelled = with_inference(rebalance(texts), "sentiment", classify("text"))
    labelled.write.mode("overwrite").saveAsTable(get("output_table"))
    mlflow.log_param("model", classify.model_info["model"])
    mlflow.log_metrics(metrics(classify).numbers())

display(spark.table(get("output_table")))

# COMMAND ----------

# MAGIC %md
# MAGIC ## Run it without Spark
# MAGIC MLflow's own loader gives the same structured results.

# COMMAND ----------

model = mlflow.pyfunc.load_model(f"models:/{name}@champion")
model.predict(texts.limit(5).toPandas())
