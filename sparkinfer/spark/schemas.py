"""The ways in which a user can describe an answer, as the JSON Schema that a job keeps."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from pyspark.sql.types import DataType

from sparkinfer.errors import OptionError
from sparkinfer.spark.udf import arrow_type
from sparkinfer.tasks.answer_schema import ARROW_TYPE

Schema = str | DataType | Mapping[str, Any] | type
"""DDL, a `StructType`, a JSON Schema, or a Pydantic class."""

_DOUBLES_DIGITS = 15
_MOST_PLACES = 8
"""To which llguidance holds a decimal. With more, the model writes any number, and it is rounded."""
_SIMPLE = {
    pa.string(): {"type": "string"},
    pa.bool_(): {"type": "boolean"},
    pa.date32(): {"type": "string", "format": "date"},
    pa.timestamp("us", "UTC"): {"type": "string", "format": "date-time"},
}


def as_json_schema(schema: Schema) -> dict[str, Any]:
    if isinstance(schema, str) and schema.lstrip().startswith("{"):
        raise OptionError("A schema that is a string must be DDL. Pass a JSON Schema as a dict, with json.loads.")
    if isinstance(schema, str | DataType):
        return _of_type(arrow_type(schema))
    describe = getattr(schema, "model_json_schema", None)
    if not (describe or isinstance(schema, Mapping)):
        raise OptionError("schema must be DDL, a StructType, a JSON Schema as a dict, or a Pydantic class.")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(describe() if describe else schema))
    except TypeError as error:
        raise OptionError(f"schema is not JSON: {error}.") from error
    return copy


def _of_type(kind: pa.DataType) -> dict[str, Any]:
    if pa.types.is_struct(kind):
        if len({field.name for field in kind}) < kind.num_fields:
            raise OptionError("schema has two fields of one name. Rename one.")
        fields = {f.name: _or_null(_of_type(f.type)) if f.nullable else _of_type(f.type) for f in kind}
        return {"type": "object", "properties": fields, "required": list(fields)}
    if pa.types.is_list(kind):  # DDL cannot say that elements are never null, and a null one would mean nothing.
        return {"type": "array", "items": _of_type(kind.value_type)}
    if pa.types.is_decimal(kind):
        whole = kind.precision - kind.scale
        largest = round(10.0**whole - 10.0 ** max(-kind.scale, whole - _DOUBLES_DIGITS), kind.scale)
        bounds = {"minimum": -largest, "maximum": largest} if whole <= _DOUBLES_DIGITS else {}
        if 0 <= kind.scale <= _MOST_PLACES:
            bounds["multipleOf"] = float(f"1e-{kind.scale}")
        return {"type": "number", **bounds, ARROW_TYPE: [kind.precision, kind.scale]}
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return {"type": "integer" if pa.types.is_integer(kind) else "number", ARROW_TYPE: str(kind)}
    if kind not in _SIMPLE:
        raise OptionError(
            f"A model cannot be made to write the type {kind}. Use strings, numbers, booleans, dates, timestamps, "
            "arrays and structs. For a map, use array<struct<key, value>>."
        )
    return dict(_SIMPLE[kind])


def _or_null(schema: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [schema, {"type": "null"}]}
