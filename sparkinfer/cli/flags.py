"""The command's flags, each declared once. One that is left out keeps the library's default."""

import codecs
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple, TypeVar, get_args

import click

from sparkinfer.logs import log
from sparkinfer.options import BackendName, LongText, OnError, Precision

Flag = Callable[[Any], Any]
Group = TypeVar("Group")
POSITIVE = click.IntRange(min=1)


def combine(*flags: Flag) -> Flag:
    def add(command: Any) -> Any:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return add


def pop_fields(group: type[Group], values: dict[str, Any]) -> Group:
    """Moves the values that the dataclass `group` has fields for out of `values`."""
    return group(**{field.name: values.pop(field.name) for field in fields(group) if field.name in values})  # type: ignore[arg-type]


def without_unset(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _one_of(literal: Any) -> Any:
    return click.Choice(get_args(literal))


def _device(_context: object, _flag: object, value: str | None) -> str | int | None:
    if value in (None, "auto", "cpu"):
        return value
    try:
        return int(str(value))
    except ValueError:
        raise click.BadParameter("Pass auto, cpu, or a GPU's number.") from None


def _encoding(_context: object, _flag: object, value: str) -> str:
    try:
        "a".encode(value)
    except LookupError:
        raise click.BadParameter(f"{value!r} is no encoding. Common ones are cp1252 and utf-16.") from None
    return codecs.lookup(value).name.removesuffix("-sig")


def _delimiter(_context: object, _flag: object, value: str | None) -> str | None:
    if value in ("tab", r"\t"):
        return "\t"
    if value is not None and (len(value) != 1 or value in '"\\\r\n'):
        raise click.BadParameter("Pass one character, such as ';', or 'tab'.")
    return value


def _conf(_context: object, _flag: object, values: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in value for value in values):
        raise click.BadParameter("Pass KEY=VALUE.")
    return dict(value.split("=", 1) for value in values)


def _terms(_context: object, _flag: object, values: tuple[str, ...]) -> list[str] | None:
    return list(values) or None


def _labels(_context: object, _flag: object, values: tuple[str, ...]) -> list[str] | None:
    return [label.strip() for value in values for label in value.split(",")] or None


def _patterns(_context: object, _flag: object, values: tuple[str, ...]) -> list[re.Pattern[str]] | None:
    try:
        return list(map(re.compile, values)) or None
    except re.error as error:
        raise click.BadParameter(f"It is no regular expression: {error}.") from None


def _json_object(_context: object, _flag: object, value: str | None) -> dict[str, Any] | None:
    try:
        parsed = None if value is None else json.loads(value)
    except ValueError as error:
        raise click.BadParameter(f"It is not JSON: {error}.") from None
    if not isinstance(parsed, dict | None):
        raise click.BadParameter("Pass a JSON object, in braces.")
    return parsed


def _schema(context: object, flag: object, value: str | None) -> str | dict[str, Any] | None:
    return _json_object(context, flag, value) if value and value.lstrip().startswith("{") else value


def _verbose(_context: object, _flag: object, value: bool) -> None:
    if value:
        log.setLevel(logging.INFO)
        log.addHandler(logging.StreamHandler())


VERBOSE = click.option(
    "--verbose", "-v", is_flag=True, expose_value=False, callback=_verbose, help="Show logs and tracebacks."
)
OVERWRITE = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
CACHE_DIR = click.option("--cache-dir", metavar="DIR", help="Where models are downloaded and prepared.")
PRECISION = click.option("--precision", type=_one_of(Precision), help="The model's number format.")
DEVICE = click.option("--device", callback=_device, metavar="auto|cpu|N", help="N counts the task's own GPUs.")
MAX_LENGTH = click.option("--max-length", type=POSITIVE, metavar="N", help="Tokens in a window.")

MODEL_SOURCE = combine(
    click.option("--revision", help="A branch, tag or commit of a Hub model."),
    click.option("--subfolder", metavar="DIR", help="Where the model is, within its folder or Hub repository."),
    click.option("--tokenizer", metavar="NAME", help="A Hub name or a folder, in place of the model's own tokenizer."),
    click.option("--trust-remote-code", is_flag=True, help="Run the code that comes with the model."),
    CACHE_DIR,
    VERBOSE,
)
MODEL = click.option("--model", "-m", required=True, help="A Hub name, a folder or an MLflow URI.")
OPTIONAL_MODEL = click.option("--model", "-m", help="An entity tagger. Without one, only patterns are masked.")
LOADING = combine(
    MODEL_SOURCE,
    DEVICE,
    MAX_LENGTH,
    click.option("--long-text", type=_one_of(LongText), help="What to do with text past the window."),
)
RUNNING = combine(
    PRECISION,
    click.option("--backend", type=_one_of(BackendName), help="What runs the model."),
    click.option("--engine", metavar="FILE", help="A TensorRT engine or an ONNX file of the model."),
    click.option("--batch-size", type=POSITIVE, metavar="N", help="The most rows in a batch."),
    click.option("--on-error", type=_one_of(OnError), help="What to do with a row that fails."),
)
READING = combine(
    click.argument("source", metavar="INPUT"),
    click.option("--column", "-c", default="text", show_default=True, help="The column that has the text."),
    click.option(
        "--format",
        type=click.Choice(["parquet", "jsonl", "csv", "text"]),
        help="The input's format, where the files' names do not tell.",
    ),
    click.option("--encoding", default="utf-8", callback=_encoding, help="Of CSV, JSON Lines or plain text."),
    click.option("--delimiter", callback=_delimiter, help="Of a CSV, where the header does not tell."),
    click.option("--quotes/--no-quotes", default=None, help="Whether a CSV's quotes enclose fields, or are text."),
    click.option("--skip-rows", type=click.IntRange(min=0), default=0, metavar="N", help="Rows above a CSV's header."),
)
WRITING = combine(
    click.option("--output", "-o", metavar="DIR|table:NAME", help="Without it, the first rows are printed."),
    click.option("--output-format", type=click.Choice(["parquet", "jsonl"]), help="The default is parquet."),
    OVERWRITE,
    click.option("--checkpoint", metavar="DIR", help="Record progress here, and resume from it."),
    click.option("--files-per-step", type=POSITIVE, default=1, metavar="N", help="Files between checkpoints."),
    click.option("--rows", type=POSITIVE, default=10, metavar="N", help="How many to print without --output."),
)
SPARK = combine(
    click.option("--master", metavar="URL", help="Spark's master. The default is every local core."),
    click.option("--conf", multiple=True, callback=_conf, metavar="KEY=VALUE", help="A Spark setting."),
)

TASK_FLAGS = {
    "source_lang": click.option("--source-lang", metavar="CODE", help="The text's language."),
    "target_lang": click.option("--target-lang", metavar="CODE", help="The language to translate into."),
    "prefix": click.option("--prefix", help="The instruction to put before each text."),
    "keep": click.option(
        "--keep", multiple=True, callback=_terms, metavar="TERM", help="Never translate this. Repeatable."
    ),
    "keep_pattern": click.option(
        "--keep-pattern", multiple=True, callback=_patterns, metavar="REGEX", help="Nor what this matches."
    ),
    "num_beams": click.option("--num-beams", type=POSITIVE, metavar="N", help="1 is greedy search."),
    "max_new_tokens": click.option("--max-new-tokens", type=POSITIVE, metavar="N", help="The longest output."),
    "aggregation": click.option("--aggregation", help="first (the default), average, max, simple or none."),
    "ignore_labels": click.option(
        "--ignore-labels",
        multiple=True,
        callback=_labels,
        metavar="A,B",
        help="Those that mark no entity, in place of O.",
    ),
    "labels": click.option(
        "--labels", multiple=True, callback=_labels, metavar="A,B", help="Those to mask. The default is all."
    ),
    "question": click.option("--question", help="What to ask of every row."),
    "question_column": click.option(
        "--question-column", metavar="NAME", help="Or the column that has each row's question."
    ),
    "max_answer_len": click.option(
        "--max-answer-len", type=POSITIVE, metavar="N", help="The longest answer, in tokens."
    ),
    "handle_impossible_answer": click.option(
        "--handle-impossible-answer", is_flag=True, default=None, help="Give an empty answer where there is none."
    ),
    "system": click.option("--system", help="The system message."),
    "template": click.option("--template", help="The prompt, in which each {field} names a column."),
    "choices": click.option(
        "--choices", multiple=True, callback=_labels, metavar="A,B", help="The answer is one of these."
    ),
    "schema": click.option("--schema", callback=_schema, help="The answer is this struct: DDL, or a JSON Schema."),
    "stop": click.option(
        "--stop", multiple=True, callback=_terms, metavar="TEXT", help="End the answer here. Repeatable."
    ),
    "usage": click.option("--usage", is_flag=True, default=None, help="Also give each row's counts of tokens."),
    "chat": click.option("--chat/--no-chat", default=None, help="Whether to apply the model's chat template."),
    "chat_options": click.option(
        "--chat-options", callback=_json_object, metavar="JSON", help="That template's arguments."
    ),
    "do_sample": click.option("--do-sample", is_flag=True, default=None, help="Sample, in place of greedy search."),
    "temperature": click.option("--temperature", type=click.FloatRange(0, min_open=True), help="For sampling."),
    "top_p": click.option("--top-p", type=click.FloatRange(0, 1), help="For sampling."),
    "seed": click.option("--seed", type=int, help="For sampling: a retried task then draws the same again."),
    "top_k": click.option("--top-k", type=POSITIVE, metavar="N", help="Also give the N best labels."),
    "prompt": click.option("--prompt", help="Text to put before each row, or the name of a model's prompt."),
    "normalize": click.option("--normalize/--no-normalize", default=None, help="Whether vectors have a length of 1."),
    "dimensions": click.option("--dimensions", type=POSITIVE, metavar="N", help="Keep a vector's first N numbers."),
    "pooling": click.option("--pooling", help="cls, mean, max or lasttoken, in place of the model's own."),
}


class Verb(NamedTuple):
    task: str
    result_column: str
    summary: str
    flags: tuple[str, ...]
    model: Flag = MODEL
    keeps_text: bool = True


_GENERATING = ("prefix", "num_beams", "max_new_tokens")
VERBS = {
    "translate": Verb(
        "translation",
        "translation",
        "Translate each row.",
        ("source_lang", "target_lang", "keep", "keep_pattern", *_GENERATING),
    ),
    "ner": Verb("ner", "entities", "Find the named entities in each row.", ("aggregation", "ignore_labels")),
    "redact": Verb(
        "redaction",
        "redacted",
        "Replace each text with one whose personal data is masked.",
        ("labels",),
        OPTIONAL_MODEL,
        keeps_text=False,
    ),
    "classify": Verb("classification", "prediction", "Label each row.", ("top_k",)),
    "embed": Verb(
        "embedding", "embedding", "Make a vector of each row.", ("prompt", "normalize", "dimensions", "pooling")
    ),
    "summarize": Verb("summarization", "summary", "Summarise each row.", _GENERATING),
    "generate": Verb(
        "generation",
        "generated",
        "Have a language model answer a prompt for each row.",
        (
            *("system", "template", "choices", "schema", "stop", "usage", "chat", "chat_options"),
            *("num_beams", "max_new_tokens", "do_sample", "temperature", "top_p", "seed"),
        ),
    ),
    "answer": Verb(
        "question_answering",
        "answer",
        "Find the answer to a question in each row.",
        ("question", "question_column", "max_answer_len", "handle_impossible_answer"),
    ),
}
TUNABLE = [name for name, verb in VERBS.items() if not {"question", "template"} & set(verb.flags)]
"""A trial times one column of text."""


def task(verbs: Iterable[str]) -> Flag:
    return click.option("--task", type=click.Choice(list(verbs)), help="The default is what the model was trained for.")


def task_flags(verbs: Iterable[str]) -> Flag:
    return combine(*(TASK_FLAGS[flag] for flag in dict.fromkeys(flag for verb in verbs for flag in VERBS[verb].flags)))
