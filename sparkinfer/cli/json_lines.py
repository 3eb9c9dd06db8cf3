"""JSON Lines: one object a line, and a schema that keeps the keys in the files' order."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from click import ClickException
from pyspark.sql import DataFrame, functions, types

from sparkinfer.cli.columns import column, repeated
from sparkinfer.logs import log


@dataclass
class _Shape:
    """The values seen at one place in the objects."""

    kinds: set[type] = field(default_factory=set)
    largest: int = 0
    keys: dict[str, "_Shape"] = field(default_factory=dict)
    items: "_Shape | None" = None

    def add(self, value: Any) -> None:
        if value is not None:
            self.kinds.add(type(value))
        if isinstance(value, dict):
            for key, inner in value.items():
                if key not in self.keys:
                    self.keys[key] = _Shape()
                self.keys[key].add(inner)
        elif isinstance(value, list):
            self.items = self.items or _Shape()
            for inner in value:
                self.items.add(inner)
        elif isinstance(value, int):
            self.largest = max(self.largest, abs(value))
        elif isinstance(value, str):
            value.encode()  # Raises on half of a surrogate pair, of which Spark would make a question mark.

    def type(self, name: str) -> types.DataType:
        if self.kinds == {dict} and self.keys:
            if twice := repeated(list(self.keys)):
                raise ClickException(f"The input has the key {twice!r} in two letter cases. Keep to one.")
            return types.StructType([types.StructField(k, inner.type(k)) for k, inner in self.keys.items()])
        if self.kinds == {dict}:  # Parquet has no empty struct.
            return types.MapType(types.StringType(), types.StringType())
        if self.kinds == {list} and self.items:
            return types.ArrayType(self.items.type(name))
        if self.kinds == {bool}:
            return types.BooleanType()
        if self.kinds == {int} and self.largest < 10**38:
            return types.LongType() if self.largest < 2**63 else types.DecimalType(38)
        if self.kinds in ({float}, {int, float}) and self.largest <= 2**53:
            return types.DoubleType()
        if self.kinds - {str}:
            log.warning("No one type holds every value of %r, so they are all kept as strings.", name)
        return types.StringType()


class JsonLines:
    def __init__(self) -> None:
        self.rows = 0
        self._shape = _Shape()

    def scan(self, file: str, lines: Iterator[str]) -> None:
        decode = json.JSONDecoder(object_pairs_hook=_object).decode
        for number, line in enumerate(lines, 1):
            if not line.strip(" \t\r\n"):
                continue
            try:
                value = decode(line)
                if not isinstance(value, dict):
                    raise ValueError("it is another kind of value")
                self._shape.add(value)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", None) or getattr(error, "reason", error)
                raise ClickException(
                    f"Line {number} of {file} is not one JSON object ({cause}). Mend it, so that each line "
                    "has one, or pass --format."
                ) from None
            self.rows += 1

    def schema(self) -> types.StructType:
        found = self._shape.type("")
        return found if isinstance(found, types.StructType) else types.StructType()


def parse(lines: DataFrame, schema: types.StructType) -> DataFrame:
    """`lines` has the line first, and then any columns that the folders' names gave."""
    line, *others = map(column, lines.columns)
    parsed = functions.from_json(line, schema, {"mode": "FAILFAST"})
    return lines.where(line.rlike(r"[^ \t]")).select(functions.inline(functions.array(parsed)), *others)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return found
