"""Times the first ten rows of a new application whose model is cached, from a started session to the result."""

import subprocess
import sys
import time
from statistics import median

from benchmarks.cases import CASES
from benchmarks.workload import frame_of, halves, job, session


def measure(spark, name, data, folder, rounds):
    """Seconds."""
    CASES[name].udf()
    times = {"sparkinfer": [], "recipe": []}
    for who in [*times] * rounds:
        said = subprocess.run([sys.executable, "-m", __name__, name, data, who], capture_output=True, check=True)
        times[who].append(float(said.stdout))
    medians = {who: median(took) for who, took in times.items()}
    print(f"\n{name}, first ten rows: " + ", ".join(f"{who} {took:.1f} s" for who, took in medians.items()), flush=True)
    return medians


def first_rows(name, data, who):
    from benchmarks import peers

    frame = frame_of(session(), halves(name, data)[1][:10], CASES[name].columns)
    began = time.perf_counter()
    job(CASES[name].udf() if who == "sparkinfer" else peers.plain_udf(peers.recipe, name, 8), frame)
    return time.perf_counter() - began


if __name__ == "__main__":
    print(first_rows(*sys.argv[1:]))
