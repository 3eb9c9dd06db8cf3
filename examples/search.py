"""Finds the passages that best answer some questions, in the columns `id` and `text` of a Parquet table."""

import argparse

from pyspark.sql import Window
from pyspark.sql import functions as F

from sparkinfer import chunk_udf, each, embedding_udf, rebalance, rerank_udf, with_inference
from sparkinfer.spark.session import get_session

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("input", help="a Parquet table")
parser.add_argument("output", help="a folder that does not exist yet")
parser.add_argument("questions", nargs="+")
parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
parser.add_argument("--chunk-tokens", type=int, default=128)
parser.add_argument("--candidates", type=int, default=50, help="the nearest chunks, which the reranker reads")
parser.add_argument("--matches", type=int, default=3, help="the best of those, which are kept")
args = parser.parse_args()

spark = get_session()
split = chunk_udf(args.embedder, max_tokens=args.chunk_tokens)
embed = embedding_udf(args.embedder, normalize=True)
rerank = rerank_udf(args.reranker)


def best(rows, column, count):
    order = Window.partitionBy("question").orderBy(F.desc(column), "id", "start")
    return rows.withColumn("rank", F.row_number().over(order)).where(F.col("rank") <= count)


# The index has a row for each document. It is stored, so that later questions need not embed the documents again.
documents = with_inference(rebalance(spark.read.parquet(args.input)), "chunks", split("text"))
documents = with_inference(documents, "vectors", each(embed)("chunks.text"))
documents.select("id", "chunks", "vectors").write.parquet(f"{args.output}/index")

index = spark.read.parquet(f"{args.output}/index").select("id", F.inline(F.arrays_zip("chunks", "vectors")))
passages = index.select("id", "chunks.*", F.col("vectors").alias("vector"))
questions = spark.createDataFrame([(question,) for question in set(args.questions)], "question string").coalesce(1)
questions = with_inference(questions, "question_vector", embed("question"))

# Both vectors have a length of 1, so their dot product is their cosine.
products = F.zip_with("vector", "question_vector", lambda a, b: a * b)
cosine = F.aggregate(products, F.lit(0.0), lambda total, product: total + product)
pairs = passages.crossJoin(F.broadcast(questions))
pairs = pairs.select("question", "id", "start", "end", "text", cosine.alias("cosine"))

candidates = rebalance(best(pairs, "cosine", args.candidates))
matches = best(with_inference(candidates, "score", rerank("question", "text")), "score", args.matches)
matches.write.parquet(f"{args.output}/matches")
spark.read.parquet(f"{args.output}/matches").orderBy("question", "rank").show(truncate=60)
