"""Translates the column `text` of a Parquet table into a new table."""

import argparse

from sparkinfer import metrics, rebalance, translation_udf, with_inference
from sparkinfer.spark.session import get_session

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("input", help="a Parquet table")
parser.add_argument("output", help="a folder that does not exist yet")
parser.add_argument("--model", default="google-t5/t5-base")
parser.add_argument("--source-lang", default="en")
parser.add_argument("--target-lang", default="fr")
args = parser.parse_args()

spark = get_session()
translate = translation_udf(args.model, source_lang=args.source_lang, target_lang=args.target_lang)

rows = rebalance(spark.read.parquet(args.input))
with_inference(rows, "translation", translate("text")).write.parquet(args.output)
print(metrics(translate))
