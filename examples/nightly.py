"""Embeds the rows of a Parquet table that have no vector yet.

It is safe to kill and to run again, one run at a time. A row is new if the output lacks its `id`: a date
would miss the rows that arrive late.
"""

import argparse
import sys
from datetime import UTC, datetime

from pyspark.errors import AnalysisException

from sparkinfer import embedding_udf, metrics, rebalance, with_inference
from sparkinfer.spark.session import get_session

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("input", help="a Parquet table with the columns id and text")
parser.add_argument("output", help="a Parquet table, which gets the columns id, vector and run")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--revision", help="the model's commit, so that every night's vectors are comparable")
args = parser.parse_args()

spark = get_session()
embed = embedding_udf(args.model, revision=args.revision)

rows = spark.read.parquet(args.input).select("id", "text")
if not rows.where("id IS NULL").isEmpty():
    sys.exit(f"Some rows of {args.input} have no id, so no run could tell whether they are new. Give each one.")

ids = rows.select("id")
try:
    # With a schema, since a first run that was killed leaves a folder with no file to take one from.
    done = spark.read.schema(ids.schema).parquet(args.output)
except AnalysisException as error:
    if "PATH_NOT_FOUND" not in str(error):
        raise
    done = ids.limit(0)
new = rebalance(rows.join(done, "id", "left_anti").dropDuplicates(["id"]))

# Each run has its own folder. An append to a shared one would also commit what a killed run left in
# _temporary, and those rows would come out twice.
folder = f"{args.output}/run={datetime.now(UTC):%Y%m%dT%H%M%SZ}"
with_inference(new, "vector", embed("text")).select("id", "vector").write.parquet(folder)
print(metrics(embed))
