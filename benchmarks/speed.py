"""Times us through Spark local[2], warm, in turns with the recipe and the expert.

python -m benchmarks.speed DATA [CASE ...]
"""

import argparse
import os
import random
from pathlib import Path

import pandas as pd
from pyspark.sql import functions as F

from benchmarks import experts
from benchmarks.cases import CASES, read
from benchmarks.recipes import SCHEMAS, recipe
from benchmarks.timing import fastest, report, seconds
from sparkinfer.spark.session import get_session

# Rows a round. The recipe gets a part of them where it is slow, and every job still lasts several seconds.
ROWS = {
    "sst2": (2400, 1200),
    "reviews": (100, 50),
    "ner": (500, 200),
    "embedding": (3000, 3000),
    "translation": (160, 32),
    "question_answering": (100, 60),
    "rerank": (240, 240),
    "zero_shot": (160, 60),
    "summarization": (6, 6),
    "generation": (160, 100),
}
BATCH_SIZES = {
    "summarization": (1, 3),
    "translation": (4, 16),
    "embedding": (16, 32, 64),
    "generation": (16, 50),
}
ROUNDS = 3


def rows_of(name, data):
    """Distinct rows, shuffled. Where a set of sentences is small, the other sets of sentences fill it up."""
    case = CASES[name]
    rows = case.rows(data)
    if name in ("sst2", "embedding"):
        rows = [*rows, *read(data, "wmt_en_fr"), *read(data, "ner")]
    rows = list(dict.fromkeys(tuple(row[column] for column in case.columns) for row in rows))
    random.Random(0).shuffle(rows)
    return rows


def frame_of(spark, rows, columns):
    """Cached, in two partitions of about the same text, so that neither core idles."""
    dealt = [sorted(rows, key=lambda row: len(row[-1]))[core::2] for core in range(2)]
    for part in dealt:
        random.Random(0).shuffle(part)
    parts = spark.sparkContext.parallelize(dealt, 2).flatMap(iter)
    frame = spark.createDataFrame(parts, ", ".join(f"{column} string" for column in columns)).cache()
    frame.count()
    return frame


def plain_udf(make, name, size):
    schema = SCHEMAS[CASES[name].factory]

    def run(*columns):
        results = make(name)(size, *(column.tolist() for column in columns))
        return pd.DataFrame(results) if schema.startswith("struct") else pd.Series(results)

    return F.pandas_udf(run, schema)


def job(udf, frame):
    frame.select(udf(*frame.columns)).write.format("noop").mode("overwrite").save()


def tuned(make, name, sizes, rows):
    """The peer at its best size, found on one core of the driver."""
    best = fastest({s: lambda r, s=s: make(name)(s, *map(list, zip(*r, strict=True))) for s in sizes}, rows)
    make.cache_clear()
    return best, plain_udf(make, name, best)


def measure(spark, name, data, with_fast):
    case, rows, (count, recipe_count) = CASES[name], rows_of(name, data), ROWS[name]
    udf = case.udf()
    rivals = {f"sparkinfer, {udf.model_info['backend']}": (udf, count)}
    if with_fast:
        rivals["sparkinfer, precision=fast"] = (case.udf(precision="fast"), count)
    if case.factory in experts.SIZES:
        experts.convert(name)
        size, peer = tuned(
            experts.expert, name, experts.SIZES[case.factory], rows[-count // (3 if name == "translation" else 6) :]
        )
        rivals[f"expert, {size} tokens a batch"] = (peer, count)
    sample = {"summarization": 3, "translation": 16, "generation": 50}.get(name, max(recipe_count // 10, 16))
    size, peer = tuned(recipe, name, BATCH_SIZES.get(name, (1, 4, 16)), rows[-sample:])
    rivals[f"recipe, batch size {size}"] = (peer, recipe_count)

    warm = frame_of(spark, rows[-2 if name == "summarization" else -8 :], case.columns)
    for peer, _ in rivals.values():
        job(peer, warm)
    rates = {label: [] for label in rivals}
    for turn in range(ROUNDS):
        chosen = (rows * 2)[turn * count % len(rows) :]
        frames = {n: frame_of(spark, chosen[:n], case.columns) for n in {count, recipe_count}}
        for label, (peer, n) in rivals.items():
            rates[label].append(n / seconds(job, peer, frames[n]))
    report(f"{name}: {case.model}", {label: sorted(values)[ROUNDS // 2] for label, values in rates.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=list(ROWS))
    parser.add_argument("--fast", action="store_true", help="also time precision='fast'")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

    spark = get_session("local[2]", **{"spark.ui.showConsoleProgress": "false"})
    for name in arguments.cases:
        measure(spark, name, arguments.data, arguments.fast)


if __name__ == "__main__":
    main()
