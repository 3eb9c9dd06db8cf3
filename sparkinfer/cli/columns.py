"""Finding a column by the name that the user typed."""

from collections.abc import Sequence

from pyspark.sql import Column, functions


def find_column(wanted: str, names: Sequence[str]) -> str | None:
    """The exact name, or else one in another letter case."""
    if wanted in names:
        return wanted
    return next((name for name in names if name.strip().casefold() == wanted.strip().casefold()), None)


def first_duplicate(names: Sequence[str]) -> str | None:
    """A name that Spark, which ignores letter case, cannot tell from an earlier one."""
    seen = set()
    for name in names:
        if name.lower() in seen:
            return name
        seen.add(name.lower())
    return None


def column(name: str) -> Column:
    """Dots and backticks are part of the name."""
    return functions.col(f"`{name.replace('`', '``')}`")


def format_names(names: Sequence[str]) -> str:
    first = ", ".join(repr(name if len(name) <= 40 else f"{name[:40]}…") for name in names[:20])
    return f"{first} and {len(names) - 20} more" if len(names) > 20 else first or "none"
