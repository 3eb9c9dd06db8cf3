"""Finds the entities in JSON files as they arrive in a folder, until it is stopped."""

import argparse

from sparkinfer import ner_udf, rebalance, with_inference
from sparkinfer.spark.session import get_session

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("input", help='a folder of files with lines such as {"id": "a1", "text": "..."}')
parser.add_argument("output", help="a Parquet table")
parser.add_argument("checkpoint", help="a folder from which a restart goes on")
parser.add_argument("--model", default="dslim/bert-base-NER")
args = parser.parse_args()

spark = get_session()
# A row that raised would stop the stream again at every restart. This puts its error in the result.
entities = ner_udf(args.model, on_error="report")

arriving = (
    spark.readStream.schema("id string, text string, _corrupt_record string")
    .option("maxFilesPerTrigger", 100)
    .option("maxFileAge", "36500d")  # By default, Spark skips a file that is a week older than the newest.
    .json(args.input)
)
tagged = with_inference(rebalance(arriving), "entities", entities("text"))
tagged.writeStream.start(args.output, "parquet", checkpointLocation=args.checkpoint).awaitTermination()
