"""Times this checkout in turns with an earlier one, through Spark, on the same rows.

python -m benchmarks.regression DATA EARLIER_CHECKOUT CASE [CASE ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.cases import CASES
from benchmarks.timing import seconds
from benchmarks.workload import ROWS, for_round, frame_of, halves, job, session

HERE = Path(__file__).parent.parent


def serve(data):
    """Reads a case, a precision and a round from each line, and prints the job's seconds."""
    spark, udfs = session(), {}
    for name, precision, turn in map(str.split, sys.stdin):
        case, (tuning, rows), count = CASES[name], halves(name, data), ROWS[name][0]
        if (name, precision) not in udfs:
            spark.sparkContext.environment["WORKERS"] = name  # New ones, which hold no other model.
            udfs[name, precision] = case.udf(precision=precision)
            job(udfs[name, precision], frame_of(spark, tuning[: count // 3], case.columns))
        frame = frame_of(spark, for_round(rows, int(turn), count), case.columns)
        print(seconds(job, udfs[name, precision], frame), flush=True)


def start(checkout, data, stack):
    """A driver that runs these benchmarks on that checkout's package."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (folder / "sparkinfer").symlink_to(checkout.resolve() / "sparkinfer")
    (folder / "benchmarks").symlink_to(HERE.resolve() / "benchmarks")
    settings = {"PYTHONPATH": str(folder), "PYSPARK_PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", f"from benchmarks.regression import serve; serve({str(data.resolve())!r})"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return stack.enter_context(subprocess.Popen(command, cwd=folder, env=os.environ | settings, **pipes))


def ask(driver, *words):
    print(*words, file=driver.stdin, flush=True)
    return float(driver.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("earlier", type=Path)
    parser.add_argument("cases", nargs="+", help="those that both checkouts can run")
    parser.add_argument("--precision", action="append", help="default: auto and fast")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        earlier, ours = (start(checkout, arguments.data, stack) for checkout in (arguments.earlier, HERE))
        for name in arguments.cases:
            for precision in arguments.precision or ("auto", "fast"):
                turns = [(name, precision, turn) for turn in range(arguments.rounds)]
                ratios = [ask(earlier, *turn) / ask(ours, *turn) for turn in turns]
                spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
                print(f"{name}, {precision}: {median(ratios):.2f} times the earlier rate, {spread}", flush=True)


if __name__ == "__main__":
    main()
