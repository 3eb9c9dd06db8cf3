"""Tries backends and precisions, then batch sizes on the best of them, and recommends one set of options."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import click
import numpy as np
from pyspark.sql import SparkSession, functions

from sparkinfer.cli.columns import column
from sparkinfer.cli.measurement import Measurement, measure
from sparkinfer.cli.planning import plan_job
from sparkinfer.cli.reading import InputFlags, open_input
from sparkinfer.errors import DeviceError
from sparkinfer.models.outputs import Output
from sparkinfer.spark.devices import task_placement

# The share of rows that must agree with float32, and how close a score and a vector must be to agree.
_SAME_TEXT, _SAME_LABELS = 0.99, 0.999
_SCORE_TOLERANCE, _COSINE = 1e-2, 0.999
_MIN_SPEEDUP = 1.05
"""A smaller gain may be noise, and the simpler options, which are tried first, then stand."""
_ROW = "{:<14}{:<10}{:>6}{:>10}{:>9}{:>9}{:>9}{:>8}{:>9}{:>11}"
_HEADINGS = ("backend", "precision", "batch", "rows/s", "p50 ms", "p95 ms", "peak MB", "GPU MB", "GPU use", "agreement")


@dataclass(frozen=True)
class Search:
    backends: tuple[str, ...]
    precisions: tuple[str, ...]
    batch_sizes: tuple[int, ...]
    threads: int


class Candidate(NamedTuple):
    backend: str
    precision: str
    batch_size: int | None = None


class Outcome(NamedTuple):
    candidate: Candidate
    rate: float
    agreement: float


def sample(spark: SparkSession, given: InputFlags, size: int) -> list[str]:
    source = open_input(spark, given)
    texts = source.frame.select(column(source.text).alias("text")).where(functions.col("text").rlike(r"\S"))
    rows = texts.orderBy(functions.rand(0)).limit(size).collect()
    if not rows:
        raise click.ClickException(f"The column {source.text!r} has no text. Name another with --column.")
    return [text for (text,) in rows]


def tune(texts: list[str], task: str | None, model: str, keywords: dict[str, Any], search: Search) -> None:
    placement = replace(task_placement(keywords.get("device", "auto")), threads=search.threads)
    keywords = keywords | {"on_error": "null"}
    first = Candidate("auto", "float32")
    job = plan_job(task, model, keywords | first._asdict())
    generates = job.task_type.output is Output.GENERATED_TOKENS
    needed = _SAME_TEXT if generates else _SAME_LABELS
    click.echo(
        f"{job.task_type.name} of {len(texts):,} rows on {placement.device}, threads: {search.threads}. "
        f"The first line is the reference, and auto is {job.backend}.\n{_ROW.format(*_HEADINGS)}"
    )
    reference = measure(job, placement, texts)
    if reference.counters.failures == len(texts):
        raise click.ClickException("Every row of the sample failed. Run the task itself to see the cause.")
    outcomes = [_report(first, reference, reference)]
    seen = {first._replace(backend=str(job.backend))}

    def attempt(candidate: Candidate) -> None:
        try:
            if candidate.backend == "tensorrt" and placement.gpu is None:
                raise DeviceError("TensorRT needs a GPU.")
            job = plan_job(task, model, keywords | candidate._asdict())
            if (actual := candidate._replace(backend=str(job.backend))) not in seen:
                seen.add(actual)
                outcomes.append(_report(candidate, measure(job, placement, texts), reference))
        except Exception as error:  # Any runtime's own error, or a trial that was killed for its memory.
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            click.echo(f"{_ROW.format(*_cells(candidate), *[''] * 7).rstrip()}  skipped: {reason}")

    backends = search.backends or ("auto", "transformers", *(() if generates else ("onnx", "tensorrt")))
    on_gpu = placement.gpu is not None
    precisions = search.precisions or ("float32", *(("float16", "bfloat16") if on_gpu else ("fast",)))
    for backend, precision in product(backends, precisions):
        attempt(Candidate(backend, precision))
    leader = best(outcomes, needed).candidate
    for size in search.batch_sizes or (8, 32, 128):
        attempt(leader._replace(batch_size=size))

    winner = best(outcomes, needed)
    options = {name: value for name, value in winner.candidate._asdict().items() if value not in ("auto", None)}
    flags = (f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    click.echo(
        f"\nThe fastest that agrees with float32 on {needed:.1%} of the rows, at "
        f"{winner.rate / reference.rate:.2f} times the reference's rate:\n"
        f"  command: {' '.join(flags)}\n"
        f"  Python:  {', '.join(f'{name}={value!r}' for name, value in options.items())}"
    )


def best(outcomes: list[Outcome], needed: float) -> Outcome:
    """The first outcome is the reference."""
    chosen = outcomes[0]
    for outcome in outcomes:
        if outcome.agreement >= needed and outcome.rate > chosen.rate * _MIN_SPEEDUP:
            chosen = outcome
    return chosen


def agrees(ours: Any, theirs: Any) -> bool:
    """Whether two results of one row have the same text, labels and spans, and close scores or vectors."""
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, float):
        return math.isclose(ours, theirs, abs_tol=_SCORE_TOLERANCE)
    if isinstance(ours, dict):
        return all(agrees(value, theirs[name]) for name, value in ours.items())
    if not isinstance(ours, list) or ours == theirs or len(ours) != len(theirs):
        return bool(ours == theirs)
    if isinstance(ours[0], float):
        return bool(np.dot(ours, theirs) >= _COSINE * np.linalg.norm(ours) * np.linalg.norm(theirs))
    return all(map(agrees, ours, theirs))


def _cells(candidate: Candidate) -> list[object]:
    return [value or "auto" for value in candidate]


def _report(candidate: Candidate, measurement: Measurement, reference: Measurement) -> Outcome:
    agreement = sum(map(agrees, measurement.results, reference.results)) / len(reference.results)
    counters = measurement.counters
    click.echo(
        _ROW.format(
            *_cells(candidate),
            f"{measurement.rate:,.1f}",
            *(f"{1000 * counters.latency(quantile):,.1f}" for quantile in (0.5, 0.95)),
            f"{measurement.peak_bytes / 1e6:,.0f}",
            f"{counters.peak_gpu_bytes / 1e6:,.0f}" if counters.peak_gpu_bytes else "-",
            "-" if measurement.gpu_use is None else f"{measurement.gpu_use:.0f}%",
            f"{agreement:.1%}",
        )
        + (f"  {counters.failures:,} rows failed" if counters.failures else "")
    )
    return Outcome(candidate, measurement.rate, agreement)
