"""The commands and their help. Each imports the module that does its work only when it runs."""

from typing import Any, get_args

import click

from sparkinfer.cli import flags
from sparkinfer.cli.flags import POSITIVE, Verb, pop_fields, without_unset
from sparkinfer.options import BackendName, Precision

_INPUT = "INPUT is a file, a folder or a glob of Parquet, JSON Lines, CSV or plain text, or table:NAME."


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sparkinfer")
@click.pass_context
def sparkinfer(context: click.Context) -> None:
    """Run Hugging Face models on files and tables, with Spark.

    \b
    sparkinfer ner reviews.csv --model dslim/bert-base-NER --output entities

    A private model's token is read from HF_TOKEN.
    """
    _help_without_subcommand(context)


def _help_without_subcommand(context: click.Context) -> None:
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def _add_verb(name: str, verb: Verb) -> None:
    def command(model: str | None, master: str | None, conf: dict[str, str], **values: Any) -> None:
        from sparkinfer.cli.inference import infer
        from sparkinfer.cli.reading import InputFlags
        from sparkinfer.cli.spark_session import session
        from sparkinfer.cli.writing import OutputFlags

        source, output = pop_fields(InputFlags, values), pop_fields(OutputFlags, values)
        if "question" in verb.flags and (values["question"] is None) == (values["question_column"] is None):
            raise click.UsageError("Pass either --question or --question-column.")
        if values.get("template") and source.column != "text":
            raise click.UsageError("The fields of --template name its columns. Leave --column out.")
        with session(master, conf, tables=bool(source.table or output.table)) as spark:
            infer(spark, source, output, verb, model, without_unset(values))

    declare = flags.combine(
        flags.READING,
        verb.model,
        flags.LOADING,
        flags.task_flags([name]),
        click.option("--result-column", default=verb.result_column, show_default=True, help="The new column."),
        flags.WRITING,
        flags.RUNNING,
        flags.SPARK,
    )
    sparkinfer.command(name, help=f"{verb.summary}\n\n{_INPUT}")(declare(command))


for _name, _verb in flags.VERBS.items():
    _add_verb(_name, _verb)


def _search_flag(name: str, kind: Any, what: str) -> flags.Flag:
    return click.option(f"--{name}", f"{name.replace('-', '_')}s", type=kind, multiple=True, help=what)


@sparkinfer.command(epilog=_INPUT)
@flags.READING
@flags.MODEL
@flags.LOADING
@flags.task(flags.TUNABLE)
@flags.task_flags(flags.TUNABLE)
@click.option("--sample", type=POSITIVE, default=256, show_default=True, help="How many rows to time.")
@click.option("--threads", type=POSITIVE, default=1, show_default=True, help="Your spark.task.cpus.")
@_search_flag("backend", click.Choice(get_args(BackendName)), "Try only these. Repeat the flag for several.")
@_search_flag("precision", click.Choice(get_args(Precision)), "Likewise.")
@_search_flag("batch-size", POSITIVE, "Likewise.")
@flags.SPARK
def tune(model: str, task: str | None, sample: int, master: str | None, conf: dict[str, str], **values: Any) -> None:
    """Find the fastest options that agree with float32."""
    from sparkinfer.cli import tuning
    from sparkinfer.cli.reading import InputFlags
    from sparkinfer.cli.spark_session import session

    source, search = pop_fields(InputFlags, values), pop_fields(tuning.Search, values)
    keywords = without_unset(values)
    own = flags.VERBS[task].flags if task else ()
    if stray := [name for name in flags.TASK_FLAGS if name in keywords and name not in own]:
        verbs = " or ".join(name for name, verb in flags.VERBS.items() if stray[0] in verb.flags)
        raise click.UsageError(f"--{stray[0].replace('_', '-')} goes with --task {verbs}.")
    with session(master, conf, tables=bool(source.table)) as spark:
        texts = tuning.sample(spark, source, sample)
    tuning.tune(texts, _task(task), model, keywords, search)


@sparkinfer.command()
@click.argument("model")
@click.argument("folder")
@flags.task(flags.VERBS)
@flags.OVERWRITE
@flags.MODEL_SOURCE
def prepare(model: str, folder: str, task: str | None, overwrite: bool, **values: Any) -> None:
    """Write a model as a folder for an offline cluster."""
    from sparkinfer.cli.model_files import write_folder

    write_folder(model, folder, _task(task), overwrite, without_unset(values))


@sparkinfer.command()
@click.argument("model")
@click.argument("file")
@flags.PRECISION
@flags.OVERWRITE
@flags.MODEL_SOURCE
def export(model: str, file: str, overwrite: bool, **values: Any) -> None:
    """Write an encoder as an ONNX file."""
    from sparkinfer.cli.model_files import write_file
    from sparkinfer.engines import export_onnx

    write_file(export_onnx, [".onnx"], model, file, overwrite, without_unset(values))


@sparkinfer.command("build-engine")
@click.argument("model")
@click.argument("file")
@flags.PRECISION
@flags.MAX_LENGTH
@flags.DEVICE
@flags.OVERWRITE
@flags.MODEL_SOURCE
def build(model: str, file: str, overwrite: bool, **values: Any) -> None:
    """Build a TensorRT engine for this machine's GPU.

    MODEL is an encoder, or an ONNX file.
    """
    from sparkinfer.cli.model_files import write_file
    from sparkinfer.engines import build_engine

    write_file(build_engine, [".trt", ".engine", ".plan"], model, file, overwrite, without_unset(values))


@sparkinfer.group(invoke_without_command=True)
@click.pass_context
def cache(context: click.Context) -> None:
    """List or remove prepared models and engines."""
    _help_without_subcommand(context)


@cache.command("list")
@flags.CACHE_DIR
def list_cache(cache_dir: str | None) -> None:
    """Show each entry's size and last use."""
    from sparkinfer.cli import cache_commands

    cache_commands.show(cache_dir)


@cache.command()
@click.option("--older-than", type=click.IntRange(0, 36500), default=30, show_default=True, help="Days since last use.")
@click.option("--all", "everything", is_flag=True, help="Remove every entry.")
@flags.CACHE_DIR
def prune(older_than: int, everything: bool, cache_dir: str | None) -> None:
    """Remove the entries that have not been used lately."""
    from sparkinfer.cli import cache_commands

    cache_commands.prune(cache_dir, None if everything else older_than)


def _task(verb: str | None) -> str | None:
    return flags.VERBS[verb].task if verb else None
