"""The rows that are timed, and the Spark job that runs them."""

import random

from benchmarks.cases import CASES, read
from sparkinfer.spark.session import get_session

ROWS = {
    "sst2": (1500, 280),
    "reviews": (100, 36),
    "mixed": (600, 150),
    "ner": (640, 150),
    "redaction": (640, 150),
    "embedding": (4000, 1800),
    "mpnet": (800, 300),
    "modernbert": (600, 200),
    "deberta": (400, 80),
    "bart_mnli": (40, 12),
    "translation": (200, 16),
    "zero_shot": (240, 60),
    "question_answering": (120, 44),
    "rerank": (460, 180),
    "generation": (300, 128),
    "summarization": (24, 12),
    "t5_base": (100, 8),
    "marian": (100, 0),
    "nllb_600m": (24, 0),
    "bart_cnn": (8, 4),
    "flan": (240, 64),
    "chat": (160, 32),
}
"""A job's rows: for us and the experts, and for the slower peers. Each job then lasts several seconds."""


def session(cores=2, **conf):
    return get_session(f"local[{cores}]", **{"spark.ui.showConsoleProgress": "false"}, **conf)


def halves(name, data):
    """Distinct rows, shuffled: those to tune on, and those to report on. Small sets of sentences are filled up."""
    case = CASES[name]
    rows = case.rows(data)
    if name in ("sst2", "embedding", "mpnet", "modernbert"):
        rows = [*rows, *read(data, "wmt_en_fr"), *read(data, "ner")]
    rows = list(dict.fromkeys(tuple(row[column] for column in case.columns) for row in rows))
    random.Random(0).shuffle(rows)
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def for_round(rows, turn, count):
    """Sorted by length. A round goes on where the last one stopped."""
    assert count <= len(rows)
    return sorted((rows * 2)[turn * count % len(rows) :][:count], key=lambda row: len(row[-1]))


def thinned(rows, count):
    """Fewer rows, of the same lengths if `rows` is sorted."""
    return [rows[int((i + 0.5) * len(rows) / count)] for i in range(count)]


def frame_of(spark, rows, columns):
    """Cached, in two partitions of about the same text, so that neither core idles."""
    rows = sorted(rows, key=lambda row: len(row[-1]))
    dealt = [rows[0::4] + rows[3::4], rows[1::4] + rows[2::4]]
    for part in dealt:
        random.Random(0).shuffle(part)
    parts = spark.sparkContext.parallelize(dealt, 2).flatMap(iter)
    frame = spark.createDataFrame(parts, ", ".join(f"{column} string" for column in columns)).cache()
    frame.count()
    return frame


def job(udf, frame):
    frame.select(udf(*frame.columns)).write.format("noop").mode("overwrite").save()
