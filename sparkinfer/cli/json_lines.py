"""JSON Lines: one object a line, and a schema that keeps the keys in the files' order."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from click import ClickException
from pyspark.sql import DataFrame, functions, types

from sparkinfer.cli.columns import column, first_duplicate
from sparkinfer.logs import log

_MOST_DIGITS = 38


@dataclass
class _Numbers:
    """What a type needs in order to hold each of the numbers seen, digit for digit."""

    whole_digits: int = 1
    scale: int = 0
    are_longs: bool = True
    are_doubles: bool = True
    are_printed_doubles: bool = True
    """Doubles, but perhaps with all 17 digits, as C prints them: 0.10000000000000001."""
    are_finite: bool = True

    def add(self, number: Decimal) -> None:
        if not number.is_finite():
            self.are_finite = False
            return
        self.whole_digits = max(self.whole_digits, number.adjusted() + 1)
        self.scale = max(self.scale, -int(number.as_tuple().exponent))
        self.are_longs &= -(2**63) <= number < 2**63
        if Decimal(repr(double := float(number))) != number:
            self.are_doubles = False
            self.are_printed_doubles &= Decimal(f"{double:.17g}") == number

    def type(self, are_integers: bool) -> types.DataType | None:
        if self.are_longs if are_integers else self.are_doubles:
            return types.LongType() if are_integers else types.DoubleType()
        if self.are_finite and self.whole_digits + self.scale <= _MOST_DIGITS:
            return types.DecimalType(_MOST_DIGITS, self.scale)
        return types.DoubleType() if self.are_printed_doubles and not are_integers else None


@dataclass
class _Shape:
    """The values seen at one place in the objects."""

    kinds: set[type] = field(default_factory=set)
    numbers: _Numbers = field(default_factory=_Numbers)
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
        elif type(value) in (int, Decimal):
            self.numbers.add(Decimal(value))
        elif isinstance(value, str):
            value.encode()  # Raises on half of a surrogate pair, of which Spark would make a question mark.

    def type(self, column: str | None) -> types.DataType:
        """Messages name only the column: the keys inside it may be data."""
        if self.kinds == {dict} and self.keys:
            if twice := first_duplicate(list(self.keys)):
                which = f"a key of {column!r}" if column else f"the key {twice!r}"
                raise ClickException(f"The input has {which} in two letter cases. Keep to one.")
            fields = (types.StructField(key, inner.type(column or key)) for key, inner in self.keys.items())
            return types.StructType(list(fields))
        if self.kinds == {dict}:  # Parquet has no empty struct.
            return types.MapType(types.StringType(), types.StringType())
        if self.kinds == {list} and self.items:
            return types.ArrayType(self.items.type(column))
        if self.kinds == {bool}:
            return types.BooleanType()
        if self.kinds and self.kinds <= {int, Decimal} and (number := self.numbers.type(self.kinds == {int})):
            return number
        if self._is_rounded_as_text():
            raise ClickException(
                f"No type of Spark's holds every digit of the numbers in {column!r}. Put them in quotes."
            )
        if self.kinds - {str}:
            log.warning("No one type holds every value of %r, so they are all kept as strings.", column)
        return types.StringType()

    def _is_rounded_as_text(self) -> bool:
        """Spark makes a string of a fraction by way of a double."""
        inner = [*self.keys.values(), *filter(None, [self.items])]
        is_rounded = Decimal in self.kinds and not self.numbers.are_printed_doubles
        return is_rounded or any(shape._is_rounded_as_text() for shape in inner)


class JsonLines:
    def __init__(self) -> None:
        self.rows = 0
        self._shape = _Shape()

    def scan(self, file: str, lines: Iterator[str]) -> None:
        decode = json.JSONDecoder(object_pairs_hook=_object, parse_float=Decimal, parse_constant=Decimal).decode
        for number, line in enumerate(lines, 1):
            if not line.strip(" \t\r\n"):
                continue
            if not self.rows and line.lstrip().startswith("["):
                raise ClickException(
                    f"{file} is a JSON array, and JSON Lines has one object a line. `jq -c '.[]'` converts it."
                )
            try:
                value = decode(line)
                if not isinstance(value, dict):
                    raise ValueError("it is another kind of value")
                self._shape.add(value)
            except (ValueError, ArithmeticError, RecursionError) as error:
                cause = getattr(error, "msg", None) or getattr(error, "reason", error)
                raise ClickException(
                    f"Line {number} of {file} is not one JSON object ({cause}). Mend it, so that each line "
                    "has one, or pass --format."
                ) from None
            self.rows += 1

    def schema(self) -> types.StructType:
        found = self._shape.type(None)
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
