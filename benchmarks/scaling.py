"""How time and memory grow, and what a poisoned input costs.

python -m benchmarks.scaling DATA [poison] [rows] [length] [memory] [cores]
"""

import argparse
import multiprocessing
import os
import random
import resource
import shutil
import tempfile
from pathlib import Path

import psutil
from pyspark.sql import functions as F

import sparkinfer
from benchmarks.cases import CASES, read
from benchmarks.timing import seconds
from benchmarks.workload import frame_of, halves, job, session
from sparkinfer.runner.runner import Placement, Runner
from sparkinfer.spark.session import active_session


def short_rows(spark, count, partitions):
    """Distinct, and short enough for a CPU to do many."""
    return spark.range(0, count, 1, partitions).select("id", F.concat(F.lit("item "), "id").alias("text"))


def worker_megabytes(spark, udf, frame):
    """Runs the job on new workers, and gives their largest present and peak resident memory."""
    spark.sparkContext.environment["WORKERS"] = str(random.random())
    known = set(psutil.Process().children(recursive=True))
    job(udf, frame.limit(2).select("text"))
    took = seconds(job, udf, frame.select("text"))
    workers = set(psutil.Process().children(recursive=True)) - known
    peaks = [Path(f"/proc/{w.pid}/status").read_text().split("VmHWM:")[1].split()[0] for w in workers]
    return took, max(w.memory_info().rss for w in workers) / 1e6, max(map(int, peaks)) * 1024 / 1e6


def poison(data):
    """Half the poisoned rows are not UTF-8, and half are too long under long_text='error'."""
    spark = session(2)
    clean = short_rows(spark, 100_000, 2)
    bad = F.when(F.col("id") % 200 == 0, F.concat(F.unhex(F.lit("FF")).cast("string"), "text"))
    dirty = clean.select(bad.when(F.col("id") % 100 == 0, F.repeat("text", 400)).otherwise(F.col("text")).alias("text"))
    udfs = [CASES["embedding"].udf(long_text="error", on_error="null") for _ in range(2)]
    before, after = (f.select(F.slice(u("text"), 1, 4)).collect() for f, u in zip((clean, dirty), udfs, strict=True))
    nulls = [i for i, row in enumerate(after) if row[0] is None]
    error = max(abs(a - b) for x, y in zip(before, after, strict=True) if y[0] for a, b in zip(x[0], y[0], strict=True))
    counted = sparkinfer.metrics(udfs[1])
    print(
        f"poison: {counted.rows} rows and {counted.failures} failures counted; exactly the poisoned rows are null: "
        f"{nulls == list(range(0, 100_000, 100))}; the others are within {error:.0e} of a clean run, in order"
    )


def rows(data):
    spark, udf = session(1), CASES["embedding"].udf()
    with tempfile.TemporaryDirectory() as folder:
        found = []
        for count in (10_000, 100_000):
            short_rows(spark, count, 1).withColumn("text", F.format_string("item %06d", "id")).write.parquet(
                f"{folder}/{count}"
            )
            found.append(worker_megabytes(spark, udf, spark.read.parquet(f"{folder}/{count}").coalesce(1)))
    (small, _, low), (large, _, high) = found
    print(f"rows: ten times as many take {large / small:.1f}x the time; peak memory {low:.0f} MB, then {high:.0f} MB")


def length(data):
    prose = " ".join(row["text"] for row in read(data, "wmt_en_fr"))
    kinds = {
        "prose": prose * 30,
        "no sentence ends": "".join(c for c in prose.lower() if c.isalpha() or c == " ") * 30,
        "no spaces": prose.replace(" ", "") * 40,
    }
    runners = {name: Runner(CASES[name].udf().job, Placement()) for name in ("sst2", "ner", "translation")}
    runners["chunk"] = Runner(sparkinfer.chunk_udf(CASES["embedding"].model, overlap=16).job, Placement())
    for kind, text in kinds.items():
        ratios = {}
        for name, runner in runners.items():
            runner.run(["Warm."])
            if name in ("sst2", "ner"):
                short, long = (seconds(runner.run, [text[:n]]) for n in (3_000, 30_000))
                ratios[f"{name}, whole"] = long / short
            # Up to the limit, the model's own time would hide everything else, so it is left out.
            short, long = (seconds(runner.task.encode, [[text[:n]]]) for n in (1_000_000, 10_000_000))
            ratios[f"{name}, tokenizing to the limit"] = long / short
        print(f"length, {kind}: " + "; ".join(f"{name} {ratio:.1f}x" for name, ratio in ratios.items()), flush=True)
    print(f"length: peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


def memory(data):
    spark = session(1)
    for name, precision in (("reviews", "auto"), ("ner", "auto"), ("ner", "fast"), ("translation", "auto")):
        udf = CASES[name].udf(precision=precision)
        frame = frame_of(spark, halves(name, data)[1][: 40 if name == "reviews" else 160], ["text"])
        weights = (udf.job.files["model"].path / "model.safetensors").stat().st_size / 1e6
        _, held, peak = worker_megabytes(spark, udf, frame)
        print(
            f"memory, {name}, {precision}: holds {held:.0f} MB, peak {peak:.0f} MB; bound {1.3 * weights + 600:.0f} MB"
        )
    source, frame, held = (
        CASES["embedding"].udf().job.files["model"].path,
        short_rows(spark, 50, 1).select("text"),
        [],
    )
    spark.sparkContext.environment["WORKERS"] = "many models"
    known = set(psutil.Process().children(recursive=True))
    with tempfile.TemporaryDirectory() as folder:
        for i in range(20):
            job(sparkinfer.embedding_udf(shutil.copytree(source, f"{folder}/{i}"), cache_dir=f"{folder}/cache"), frame)
            held.append(
                max(w.memory_info().rss for w in set(psutil.Process().children(recursive=True)) - known) // 10**6
            )
    print(f"memory, after 1, 5, 10 and 20 models: {[held[i] for i in (0, 4, 9, 19)]} MB")


def _alone(model_job, texts, barrier):
    runner = Runner(model_job, Placement())
    runner.run(texts[:50])
    barrier.wait()
    return seconds(runner.run, texts)


def cores(data):
    udf, chosen = CASES["sst2"].udf(), halves("sst2", data)[1][:1600]
    spark = session(2)
    frame = frame_of(spark, chosen, ["text"])
    job(udf, frame)
    ratios = [seconds(job, udf, frame.coalesce(1)) / seconds(job, udf, frame) for _ in range(3)]
    context, took = multiprocessing.get_context("spawn"), {}
    with context.Manager() as manager, context.Pool(2) as pool:
        for count in (1, 2):
            share = (udf.job, [text for (text,) in chosen[:800]], manager.Barrier(count))
            took[count] = max(pool.starmap(_alone, [share] * count, chunksize=1))
    print(f"cores: two give {sorted(ratios)[1]:.2f}x through Spark, and {2 * took[1] / took[2]:.2f}x as two processes")


def main():
    parts = {part.__name__: part for part in (poison, cores, rows, memory, length)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    for name in arguments.parts:
        parts[name](arguments.data)
        if running := active_session():
            running.stop()


if __name__ == "__main__":
    main()
