"""The columns that a prompt is made of, where they are not strings: conversations, and values of any type."""

import json
import math
from datetime import datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, functions

from sparkinfer.tasks.prompts import Conversation

_MARK = b"\xffconversation"
"""Where text travels as bytes, this comes before a conversation's JSON. No valid text begins with it."""
_NOT_TEXT = b"\xff"


def conversation_as_bytes(column: Column, otherwise: Column) -> Column:
    """Spark checks both branches, so each must take a column of any type."""
    kind = functions.typeof(column)
    has_messages = kind.rlike(r"^array<struct<(?=(.*,)?role:string)(?=(.*,)?content:string)")
    as_json = functions.to_json(functions.array(column)).cast("binary")
    return functions.when(has_messages, functions.concat(functions.lit(bytearray(_MARK)), as_json)).otherwise(otherwise)


def holds_messages(kind: pa.DataType) -> bool:
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind)):
        return False
    if pa.types.is_null(kind.value_type):  # pandas leaves no type to a batch of empty arrays.
        return True
    return pa.types.is_struct(kind.value_type) and {"role", "content"} <= {field.name for field in kind.value_type}


def conversations(column: pa.Array) -> list[Conversation | bytes | None]:
    return list(map(_conversation, column))


def unmarked(value: Any) -> Any:
    """The conversation, if `conversation_as_bytes` sent one."""
    if not (isinstance(value, bytes) and value.startswith(_MARK)):
        return value
    (messages,) = json.loads(value.removeprefix(_MARK))
    return None if messages is None else Conversation.of(messages)


def _conversation(row: pa.Scalar) -> Conversation | bytes | None:
    try:
        return Conversation.of(row.as_py()) if row.is_valid else None
    except UnicodeDecodeError:
        return _NOT_TEXT


def cast_to_string(column: pa.Array, from_pandas: bool) -> pa.Array:
    """As Spark's cast, for the calls that we cannot add one to: those from SQL and from MLflow.

    pandas makes doubles of the integers in a batch that has a null. So from there, no whole number ends in ".0".
    """
    if from_pandas and pa.types.is_float64(column.type):
        return pa.array([_integer_or_double(value) if value.is_valid else None for value in column], pa.large_string())
    if column.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return column.cast(pa.large_binary()).view(pa.large_string())
    return pa.array([_text(value) if value.is_valid else None for value in column], pa.large_string())


def _integer_or_double(scalar: pa.Scalar) -> str:
    return str(int(scalar.as_py())) if scalar.as_py().is_integer() and abs(scalar.as_py()) < 2**63 else _text(scalar)


def _text(scalar: pa.Scalar) -> str:
    if not scalar.is_valid:
        return "null"
    if pa.types.is_map(scalar.type):
        return "{" + ", ".join(f"{_text(entry[0])} -> {_text(entry[1])}" for entry in scalar.values) + "}"
    if pa.types.is_struct(scalar.type):
        return "{" + ", ".join(map(_text, scalar.values())) + "}"
    if pa.types.is_nested(scalar.type):
        return "[" + ", ".join(map(_text, scalar.values)) + "]"
    value = scalar.as_py()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return _as_java_writes(scalar.type.to_pandas_dtype()(value))
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}" + f".{value:%f}".rstrip(".0")
    if isinstance(value, Decimal):
        return f"{value:f}"
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _as_java_writes(number: np.floating[Any]) -> str:
    if not math.isfinite(number):
        return {"inf": "Infinity", "-inf": "-Infinity"}.get(str(number), "NaN")
    if number == 0 or 1e-3 <= abs(number) < 1e7:
        return np.format_float_positional(number, trim="0")
    return np.format_float_scientific(number, trim="0", exp_digits=1).replace("+", "").upper()
