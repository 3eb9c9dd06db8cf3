"""One timed run of a job, in a process of its own, so that its peak memory is its alone."""

import multiprocessing
import os
import re
import resource
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sparkinfer.backends.base import Placement
from sparkinfer.logs import log
from sparkinfer.runner.counters import Counters
from sparkinfer.runner.job import Job
from sparkinfer.runner.runner import Runner

_WARM_UP_ROWS = 16


class Measurement(NamedTuple):
    results: list[Any]
    rate: float
    counters: Counters
    peak_bytes: int
    gpu_use: float | None
    """Percent of the time, for the whole GPU."""


def measure(job: Job, placement: Placement, texts: list[str]) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, job, placement, texts).result()


def _run(job: Job, placement: Placement, texts: list[str]) -> Measurement:
    log.disabled = True  # Every trial would repeat the same warnings.
    os.environ["RAYON_NUM_THREADS"] = str(placement.threads)
    runner = Runner(job, placement)
    # A GPU chooses kernels and captures graphs for each new shape, which a long job pays only once.
    runner.run(texts[:_WARM_UP_ROWS] if placement.gpu is None else texts)
    runner.counters = Counters()
    with watch_gpu(placement.gpu) as readings:
        began = time.perf_counter()
        results = runner.run(texts)
        seconds = time.perf_counter() - began
    use = statistics.mean(readings) if readings else None
    return Measurement(results.to_pylist(), len(texts) / seconds, runner.counters, _peak_bytes(), use)


@contextmanager
def watch_gpu(gpu: int | None) -> Iterator[list[int]]:
    """The list is filled on leaving, with nvidia-smi's readings of the GPU's use."""
    readings: list[int] = []
    if gpu is None or not shutil.which("nvidia-smi"):
        yield readings
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_id = visible.split(",")[gpu].strip() if visible else str(gpu)
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", f"--id={gpu_id}", "--loop-ms=100"]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as watcher:
        assert watcher.stdout
        try:
            watcher.stdout.readline()  # It takes a moment to start, and this reading is from before the run.
            yield readings
        finally:
            watcher.terminate()
        readings += [int(line) for line in watcher.stdout if line.strip().isdigit()]


def _peak_bytes() -> int:
    """On Linux getrusage would give the parent's peak, which a child inherits. On macOS it counts bytes."""
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
