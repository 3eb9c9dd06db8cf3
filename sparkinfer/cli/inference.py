"""What the verbs do: read, check, run the model, write, and tell how it went."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import click
from pyspark.sql import Column, DataFrame, SparkSession, functions

from sparkinfer.cli.columns import column, find_column
from sparkinfer.cli.earlier_output import LEFTOVERS
from sparkinfer.cli.flags import Verb
from sparkinfer.cli.paths import first_few, for_display
from sparkinfer.cli.planning import plan_job
from sparkinfer.cli.reading import InputFlags, OpenedInput, open_input, text_column
from sparkinfer.cli.resuming import Checkpoint
from sparkinfer.cli.writing import Destination, OutputFlags, print_rows
from sparkinfer.runner.counters import Counters
from sparkinfer.spark.model_udf import as_udf
from sparkinfer.spark.scheduling import rebalance, with_inference
from sparkinfer.spark.session import is_connect
from sparkinfer.spark.udf import ModelUdf
from sparkinfer.tasks.prompts import PromptTemplate
from sparkinfer.udfs.metrics import metrics

_SECONDS_BETWEEN_LOG_LINES = 30


def infer(
    spark: SparkSession, given: InputFlags, output: OutputFlags, verb: Verb, model: str | None, values: dict[str, Any]
) -> None:
    fields = PromptTemplate(values["template"], "", None).fields if "template" in values else ()
    if fields:
        given = replace(given, column=fields[0], also_reads="any type")
    elif "template" in verb.flags:
        given = replace(given, also_reads="conversations")
    source = open_input(spark, given)
    asked = {name: value for name, value in values.items() if name in ("question", "question_column")}
    keywords = {name: value for name, value in values.items() if name not in asked}
    inputs = [*_question(source, given, **asked), column(source.text)]
    inputs += [column(text_column(source.frame, given.source, f, "--template", "any type")) for f in fields[1:]]
    if fields[1:]:  # An empty cell of a file is a null, and must not cost the row its answer.
        is_empty = functions.coalesce(*(value.cast("string") for value in inputs)).isNull()
        inputs = [functions.when(~is_empty, functions.coalesce(v.cast("string"), functions.lit(""))) for v in inputs]
    kept = [name for name in source.frame.columns if verb.keeps_text or name != source.text]
    if taken := find_column(output.result_column, kept):
        raise click.ClickException(f"The input already has a column {taken!r}. Name the new one with --result-column.")
    destination = Destination(spark, output, source.text if verb.keeps_text else None) if output.output else None
    checkpoint = None
    if destination:
        destination.check_safe(source, model)
        if output.checkpoint:
            checkpoint = Checkpoint(spark, source, destination, kept)
        else:
            destination.check_free()

    job = plan_job(verb.task, model, keywords, is_under_way=bool(checkpoint and checkpoint.has_rows))
    udf = as_udf(job)

    def with_results(frame: DataFrame) -> DataFrame:
        result = with_inference(frame, output.result_column, udf(*inputs))
        return result.select(*map(column, [*kept, output.result_column]))

    # The model is in a job's last stage, whose tasks Spark counts once however often they are retried.
    counted = None if is_connect(spark) else udf
    began = time.perf_counter()
    if not destination:
        # The limit comes first, so that the model runs on these rows alone and its task runs to the end.
        print_rows(with_results(source.frame.limit(output.rows)))
        ending = "These are the first rows only: --output writes them all."
    elif checkpoint:
        checkpoint.record_run(given, job, job.version, asked)
        with _progress(counted, None if checkpoint.is_resumed else source.rows):
            left = checkpoint.write(with_results(rebalance(checkpoint.rows())))
        ending = f"{'Resumed, and finished' if checkpoint.is_resumed else 'Wrote'} {for_display(destination.uri)}."
        if left:
            ending += f" No finished step wrote {first_few(left)}, now in its folder {LEFTOVERS}."
    else:
        with _progress(counted, source.rows):
            destination.write(with_results(rebalance(source.frame)))
        ending = f"Wrote {for_display(destination.uri)}."
    summary = _summary(metrics(counted) if counted else None, time.perf_counter() - began)
    click.echo(f"{summary} {ending}", err=True)


def _question(
    source: OpenedInput, given: InputFlags, question: str | None = None, question_column: str | None = None
) -> list[Column]:
    if question_column is not None:
        return [column(text_column(source.frame, given.source, question_column, "--question-column"))]
    return [] if question is None else [functions.lit(question)]


def _summary(counts: Counters | None, seconds: float) -> str:
    if counts is None:
        return (
            f"Took {seconds:,.1f} s. Spark Connect returns no counts: --on-error report marks failures and "
            "cuts in the rows."
        )
    rows = "1 row" if counts.rows == 1 else f"{counts.rows:,} rows"
    unknown = f" {counts.unknown_tokens:,} tokens were unknown to the model." if counts.unknown_tokens else ""
    return (
        f"{rows} in {seconds:,.1f} s ({counts.rows / seconds:,.1f} rows/s): "
        f"{counts.failures:,} failed, {counts.cuts:,} cut, {counts.nulls:,} null.{unknown}"
    )


@contextmanager
def _progress(udf: ModelUdf | None, total: int | None) -> Iterator[None]:
    """One line that is redrawn on a terminal, or a line now and then in a log. It moves as tasks finish."""
    live, began, done = sys.stderr.isatty(), time.monotonic(), threading.Event()

    def show() -> None:
        while not done.wait(1 if live else _SECONDS_BETWEEN_LOG_LINES):
            line = str(timedelta(seconds=round(time.monotonic() - began)))
            if udf:
                rows = metrics(udf).rows
                line += f"  {rows:,} of {total:,} rows ({rows / total:.0%})" if total else f"  {rows:,} rows"
            click.echo(f"\r{line}" if live else line, nl=not live, err=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        if live:
            click.echo("\r\x1b[K", nl=False, err=True)
