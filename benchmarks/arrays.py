"""Times each(udf) on arrays of sentences, in turns with exploding them and grouping the results again."""

import argparse
import os
import random
import sys
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from pyspark.sql import functions as F

from benchmarks.cases import CASES
from benchmarks.timing import report, seconds
from benchmarks.workload import ROWS, for_round, halves, session
from sparkinfer import each


def with_each(udf, frame):
    return frame.select("id", each(udf)("texts"))


def regrouped(udf, frame):
    """The model runs before the one shuffle, and the positions restore each array's order."""
    elements = frame.select("id", F.posexplode_outer("texts")).select("id", "pos", udf("col").alias("result"))
    return elements.groupBy("id").agg(F.sort_array(F.collect_list(F.struct("pos", "result"))).result)


def documents(spark, rows):
    """Cached arrays of 1 to 15 texts, in two partitions of about the same text."""
    parts = []
    for texts in ([text for (text,) in rows[first::2]] for first in range(2)):
        random.Random(0).shuffle(texts)
        remaining, sizes = iter(texts), cycle(range(1, 16))
        arrays = iter(lambda remaining=remaining, sizes=sizes: list(islice(remaining, next(sizes))), [])
        parts.append([(2 * number + len(parts), array) for number, array in enumerate(arrays)])
    frame = spark.createDataFrame(
        spark.sparkContext.parallelize(parts, 2).flatMap(iter), "id long, texts array<string>"
    )
    frame.cache().count()
    return frame


def measure(spark, name, data, rounds, count):
    udf, (tuning, rows) = CASES[name].udf(), halves(name, data)
    ways = {"each": with_each, "explode and regroup": regrouped}

    def job(way, frame):
        way(udf, frame).write.format("noop").mode("overwrite").save()

    warm = documents(spark, tuning[: count // 4])
    for way in ways.values():
        job(way, warm)
    rates = {label: [] for label in ways}
    for turn in range(rounds):
        frame = documents(spark, for_round(rows, turn, count))
        for label in list(ways)[:: -1 if turn % 2 else 1]:  # The second finds the words in the tokenizer's cache.
            rates[label].append(count / seconds(job, ways[label], frame))
    report(f"{name}: {CASES[name].model}", {label: median(values) for label, values in rates.items()}, "elements/s")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.arrays", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=["embedding", "sst2"])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--elements", type=int, help="in a job")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", PYSPARK_PYTHON=sys.executable)
    spark = session(**{"spark.sql.shuffle.partitions": "2"})
    for name in arguments.cases:
        measure(spark, name, arguments.data, arguments.rounds, arguments.elements or ROWS[name][0])


if __name__ == "__main__":
    main()
