"""The entry point, which turns every failure that a user can mend into one line."""

import logging
import re
from collections.abc import Sequence

import click

from sparkinfer.cli import spark_errors
from sparkinfer.cli.commands import sparkinfer
from sparkinfer.errors import SparkInferError
from sparkinfer.logs import log

# The library's messages name keywords, and this user has flags.
_KEYWORD = re.compile(
    r"(?<![\w/.'-])(?:(backend|device|precision|batch_size|cache_dir|long_text|max_length|max_new_tokens"
    r"|num_beams|on_error|source_lang|target_lang|top_k|labels|ignore_labels|prompt)=|(trust_remote_code)(?:=True)?"
    r"|(batch_size|cache_dir|long_text|max_length|max_new_tokens|source_lang|target_lang|top_k|ignore_labels)\b)"
)
_FROM_A_WORKER = re.compile(r"sparkinfer\.errors\.\w+: (.+)")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and gives its exit status."""
    level, handlers = log.level, list(log.handlers)
    try:
        return sparkinfer.main(arguments, "sparkinfer", standalone_mode=False) or 0
    except click.Abort:
        return _fail("Interrupted.", 130)
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except Exception as error:
        message = explain(error)
        if message is None or log.level == logging.INFO:  # --verbose
            raise
        return _fail(message, 1)
    finally:
        log.setLevel(level)
        log.handlers = handlers


def explain(error: BaseException) -> str | None:
    """None for an error that is neither the library's, Spark's nor the system's, and so a fault of ours."""
    if isinstance(error, SparkInferError):
        return _with_flags(str(error))
    if isinstance(error, OSError):
        return str(error)
    if type(error).__module__.partition(".")[0] not in ("pyspark", "py4j"):
        return None
    if ours := _FROM_A_WORKER.findall(str(error)):
        # A checkpoint's column cannot change its type, as 'report' would have it.
        is_checkpointed = type(error).__name__ == "StreamingQueryException"
        return _with_flags(ours[-1].replace(" or 'report'", "") if is_checkpointed else ours[-1])
    return spark_errors.describe(error)


def _with_flags(message: str) -> str:
    def flag(found: re.Match[str]) -> str:
        with_value, switch, bare = found.groups()
        name = (with_value or switch or bare).replace("_", "-")
        return f"--{name} " if with_value else f"--{name}"

    return _KEYWORD.sub(flag, message)


def _fail(message: str, status: int) -> int:
    click.echo(f"Error: {' '.join(filter(None, map(str.strip, message.splitlines())))}", err=True)
    return status
