"""Labels each line of a text file on a TensorRT engine, and prints the mean latency of a batch."""

import argparse

from sparkinfer import classification_udf, metrics, rebalance, with_inference
from sparkinfer.spark.session import get_session

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("input", help="a text file with one sentence a line")
parser.add_argument("output", help="a folder that does not exist yet, for JSON lines of text, label and score")
parser.add_argument(
    "--model",
    default="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    help="the model that the engine was built from, which gives the tokenizer and the labels",
)
parser.add_argument("--engine", help="from build_engine or trtexec; without it, each node builds its own")
parser.add_argument("--batch-size", type=int, help="the most rows in a batch; 1 for the latency of one row")
args = parser.parse_args()

spark = get_session()
classify = classification_udf(args.model, backend="tensorrt", engine=args.engine, batch_size=args.batch_size)

sentences = rebalance(spark.read.text(args.input).toDF("text"))
with_inference(sentences, "sentiment", classify("text")).select("text", "sentiment.*").write.json(args.output)

counts = metrics(classify)
print(f"{counts.rows} rows in {counts.batches} batches on {', '.join(sorted(counts.devices))}")
print(f"Mean batch latency: {counts.numbers()['batch_ms_mean']:.3f} ms")
