"""What a node's workers save by sharing a model's weights, and what it costs them in speed. Needs Linux.

python -m benchmarks.sharing DATA [--backend transformers] [--precision fast]
"""

import argparse
import math
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.cases import read
from benchmarks.timing import in_turns, report
from benchmarks.workload import frame_of, job, session
from sparkinfer import zero_shot_udf
from sparkinfer.backends import sharing
from sparkinfer.backends.base import Placement
from sparkinfer.models.spec import WEIGHTS_FILE
from sparkinfer.runner.job import plan
from sparkinfer.runner.runner import Runner
from sparkinfer.tasks.zero_shot import ZeroShot

LABELS = ["politics", "business", "sport", "science"]


def workers_memory():
    """The summed proportional set size of the workers that run the model, and how many there are."""
    sizes = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, OSError):
            if "pyspark.daemon" in process.cmdline() and "libtorch" in Path(f"/proc/{process.pid}/maps").read_text():
                sizes.append(process.memory_full_info().pss)
    return sum(sizes), len(sizes)


def measure_memory(udf, backend, weights, texts, workers):
    spark = session(workers)
    frame = spark.createDataFrame(spark.sparkContext.parallelize(texts, workers), "text string").cache()
    frame.count()
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(job, udf, frame)
        while not wait([running], timeout=2).done:
            peak = max(peak, workers_memory()[0])
        running.result()
    held, count = workers_memory()
    spark.stop()
    print(f"\n{count} workers on the {backend} backend, with {weights / 1e6:,.0f} MB of weights")
    print(f"  they hold {held / 1e6:,.0f} MB at the end, and {max(peak, held) / 1e6:,.0f} MB at the most")
    print(f"  1.2 times the weights, and 500 MB each, is {1.2 * weights / 1e6 + 500 * count:,.0f} MB", flush=True)


def run_forced(planned, private, batches):
    """On a worker: the UDF's own runner, with the rule for sharing overruled."""
    sharing.PRIVATE_SHARE = math.inf if private else 0
    # A share of the GPU means nothing on a CPU. Two values make the worker keep both kinds of model loaded.
    runner = Runner(planned, Placement(share=0.5 if private else 1.0))
    for batch in batches:
        runner.run(batch.column(0).to_pylist())
        yield batch


def measure_speed(planned, texts, rounds):
    spark = session(2)
    frame = frame_of(spark, texts, ["text"])

    def run(private, _rows):
        forced = frame.mapInArrow(partial(run_forced, planned, private), frame.schema)
        forced.write.format("noop").mode("overwrite").save()

    rivals = {name: (partial(run, name == "private"), [texts] * rounds) for name in ("shared", "private")}
    in_turns(rivals, 1)  # Loads both.
    report("Two workers", in_turns(rivals, rounds))
    spark.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder that holds ner.jsonl")
    parser.add_argument("--model", default="facebook/bart-large-mnli")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rows", type=int, default=24, help="for each worker")
    parser.add_argument("--rounds", type=int, default=3, help="0 leaves out the speed")
    given = parser.parse_args()
    options = {"backend": given.backend, "precision": given.precision}
    planned = plan(ZeroShot, given.model, options, labels=LABELS)
    weights = (planned.files["model"].local() / WEIGHTS_FILE).stat().st_size
    texts = [(row["text"],) for row in read(given.data, "ner")]
    udf = zero_shot_udf(given.model, labels=LABELS, **options)
    measure_memory(udf, planned.backend, weights, texts[: given.rows * given.workers], given.workers)
    if given.rounds:
        measure_speed(planned, texts[: given.rows * 2], given.rounds)


if __name__ == "__main__":
    main()
