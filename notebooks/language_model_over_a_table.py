# Databricks notebook source
# MAGIC %md
# MAGIC # A language model over a table
# MAGIC Sorts support tickets by topic, and draws facts from them as typed columns:
# MAGIC
# MAGIC ```python
# MAGIC topic = generation_udf(model, system="You sort support tickets.", template="Subject: {subject}\n\n{body}",
# MAGIC                        choices=["billing", "delivery", "other"])
# MAGIC tickets.select(topic("subject", "body").label)
# MAGIC ```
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

from sparkinfer import generation_udf, metrics, rebalance, with_inference

dbutils.widgets.text("model", "Qwen/Qwen2.5-1.5B-Instruct")
dbutils.widgets.text("table", "", "table with subject and body (empty for a sample)")
dbutils.widgets.text("device", "0", "device (-1 for the CPU)")
dbutils.widgets.text("cache", "/dbfs/hugging_face_transformers_cache")
get = dbutils.widgets.get

os.environ["TRANSFORMERS_CACHE"] = get("cache")
model, device = get("model"), int(get("device"))
sample = [
    ("Charged twice", "My card was charged twice for order 1182. Please refund one payment."),
    ("Where is my parcel?", "Order 2207 was due on Monday, and it has still not come."),
    ("Opening hours", "Is the shop in Leeds open on Sundays?"),
]
tickets = rebalance(spark.table(get("table"))) if get("table") else spark.createDataFrame(sample, ["subject", "body"])

# COMMAND ----------

# MAGIC %md
# MAGIC ## One of some choices
# MAGIC The UDF takes a column for each field of the template. The choices are scored, not generated, so the
# MAGIC label is always one of them. The model is not shown them unless the prompt lists them.

# COMMAND ----------

topic = generation_udf(
    model,
    system="You sort support tickets. Answer with one word: billing, delivery or other.",
    template="Subject: {subject}\n\n{body}",
    choices=["billing", "delivery", "other"],
    device=device,
)
display(with_inference(tickets, "topic", topic("subject", "body")).select("subject", "topic.*"))

# COMMAND ----------

# MAGIC %md
# MAGIC ## A struct
# MAGIC The model can write only JSON of this schema. With `on_error="report"`, a row whose answer does not end
# MAGIC within `max_new_tokens` has an `error`, and the job goes on.

# COMMAND ----------

facts = generation_udf(
    model,
    system="Give the ticket's order number, or null, and whether it asks for a refund, as JSON.",
    template="{body}",
    schema="order_number int, wants_refund boolean not null",
    on_error="report",
    device=device,
)
display(with_inference(tickets, "facts", facts("body")).select("subject", "facts.result.*", "facts.error"))

# COMMAND ----------

# MAGIC %md
# MAGIC ## What it cost
# MAGIC `prefix_tokens_saved` counts the input tokens that were not computed, since another row's prompt began
# MAGIC with them. Put the instruction first, and the row's own text last.

# COMMAND ----------

metrics(facts)
