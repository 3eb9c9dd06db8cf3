"""Times each task beside its peers, through each interface, and from a new application.

The figures gather in build/speed.json, and end as the tables and the chart of docs/performance.md.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import ceiling, interfaces, speed, starting, summary
from benchmarks.cases import CASES
from benchmarks.workload import ROWS, session

PARTS = {"peers": speed, "ceiling": ceiling, "interfaces": interfaces, "start": starting}
FIGURES = Path("build/speed.json")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=list(ROWS))
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", PYSPARK_PYTHON=sys.executable)
    FIGURES.parent.mkdir(exist_ok=True)
    figures = json.loads(FIGURES.read_text()) if FIGURES.exists() else {}
    spark = session(**interfaces.CONNECT_SERVER)
    with tempfile.TemporaryDirectory() as temporary:
        for part in arguments.part or PARTS:
            for name in arguments.cases:
                if part != "interfaces" and not (CASES[name].has_peers or (part == "peers" and CASES[name].shape)):
                    continue
                spark.sparkContext.environment["WORKERS"] = f"{part} {name}"  # New ones, which hold no other model.
                folder = Path(temporary, f"{part}-{name}")
                measured = PARTS[part].measure(spark, name, arguments.data, folder, arguments.rounds)
                figures.setdefault(part, {})[name] = measured
                FIGURES.write_text(json.dumps(figures, indent=1))
    summary.write(json.loads(FIGURES.read_text()), FIGURES.with_suffix(".svg"))


if __name__ == "__main__":
    main()
