"""Translates and tags a few rows on local Spark."""

import sys

from pyspark.sql import functions as F

from sparkinfer import SparkInferError, ner_udf, translation_udf
from sparkinfer.spark.session import get_session

ROWS = [
    "The shop opens at nine. Dogs stay outside.",
    "Wojciechowski visited Ouagadougou.",
    "She works for AT&T in Dallas.",
    "",
    None,
]

try:
    spark = get_session("local[1]", **{"spark.ui.showConsoleProgress": "false"})
    translate = translation_udf("google-t5/t5-small", source_lang="en", target_lang="fr")
    entities = ner_udf("dslim/bert-base-NER")
except SparkInferError as error:
    sys.exit(str(error))

df = spark.createDataFrame([(text,) for text in ROWS], "text string")
found = F.transform(entities("text"), lambda entity: F.concat_ws(": ", entity.entity_group, entity.word))
df.select("text", translate("text").alias("french"), found.alias("entities")).show(truncate=False)
