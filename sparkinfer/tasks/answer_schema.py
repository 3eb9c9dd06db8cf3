"""A user's JSON Schema as an Arrow type, and as a schema that allows only what that type can hold."""

import math
from collections.abc import Callable, Mapping
from datetime import date, datetime
from decimal import Context, Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkinfer.errors import OptionError

ARROW_TYPE = "x-arrow-type"
"""In a schema that we made from a Spark type: the type of a number. For a decimal, its precision and scale."""

_SIMPLE = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_LONGEST_INTEGER = 9_223_372_036_854_774_784
"""llguidance reads a bound as a double. This is the last one below 2**63."""
_ANNOTATIONS = {"$defs", "definitions", "default", "description", "examples", "title", ARROW_TYPE}


class AnswerSchema(NamedTuple):
    type: pa.DataType
    enforced: dict[str, Any]
    convert: Callable[[Any], Any]
    """From parsed JSON that is not null to what Arrow takes. Raises `ValueError` or `ArithmeticError`."""

    @classmethod
    def of(cls, schema: Mapping[str, Any]) -> "AnswerSchema":
        read = _Reader(schema).read(schema, "schema")
        if not pa.types.is_struct(read.type) or "anyOf" in read.enforced:
            raise OptionError("schema must describe an object with properties. Wrap this one in a field.")
        return read

    def value(self, parsed: Any) -> Any:
        return None if parsed is None else self.convert(parsed)


class _Reader:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._open_references: set[str] = set()

    def read(self, schema: Any, path: str) -> AnswerSchema:
        if not isinstance(schema, Mapping):
            raise _refusal(path, "has no type")
        own = {name: value for name, value in schema.items() if name not in _ANNOTATIONS}
        if "$ref" in own:
            return self._referred(own.pop("$ref"), own, path)
        if len(own.get("allOf", ())) == 1:
            return self.read({**own.pop("allOf")[0], **own}, path)
        if options := own.pop("anyOf", None) or own.pop("oneOf", None):
            return _union([self.read({**own, **option}, path) for option in options], path)
        values = [own["const"]] if "const" in own else own.get("enum", [])
        kind = own.get("type") or list(dict.fromkeys(_SIMPLE.get(type(value)) for value in values))
        kind = kind or ("object" if "properties" in own else None)
        if isinstance(kind, list):
            return _union([self.read({**schema, "type": one or "unknown"}, path) for one in kind], path)
        if kind == "object":
            return self._object(own, path)
        if kind == "array":
            item = self.read(own.get("items"), f"{path}[]")
            return AnswerSchema(pa.list_(item.type), own | {"items": item.enforced}, lambda v: [*map(item.value, v)])
        if kind in ("integer", "number"):
            return _number(own, schema.get(ARROW_TYPE) or ("int64" if kind == "integer" else "double"))
        if kind == "string":
            return _text(own)
        if kind in ("boolean", "null"):
            return AnswerSchema(pa.bool_() if kind == "boolean" else pa.null(), own, bool)
        raise _refusal(path, "has no type")

    def _referred(self, reference: str, siblings: dict[str, Any], path: str) -> AnswerSchema:
        if reference in self._open_references:
            raise _refusal(path, "contains itself")
        start, *steps = reference.split("/")
        target: Any = self._root if start == "#" else None
        for step in steps:
            target = target.get(step) if isinstance(target, Mapping) else None
        if not isinstance(target, Mapping):
            raise OptionError(f"{path} refers to {reference}, which is not in the schema. Put it under $defs.")
        self._open_references.add(reference)
        read = self.read({**target, **siblings}, path)
        self._open_references.remove(reference)
        return read

    def _object(self, schema: dict[str, Any], path: str) -> AnswerSchema:
        given = schema.get("properties")
        if not given or not isinstance(given, Mapping):
            raise _refusal(path, "has no properties")
        fields = {name: self.read(own, f"{path}.{name}") for name, own in given.items()}
        for name, field in fields.items():
            if pa.types.is_null(field.type):
                raise _refusal(f"{path}.{name}", "is always null")

        def convert(value: dict[str, Any]) -> dict[str, Any]:
            return {name: field.value(value.get(name, given[name].get("default"))) for name, field in fields.items()}

        enforced = {"properties": {name: f.enforced for name, f in fields.items()}, "additionalProperties": False}
        arrow_type = pa.struct([(name, field.type) for name, field in fields.items()])
        return AnswerSchema(arrow_type, schema | enforced | {"type": "object"}, convert)


def _union(options: list[AnswerSchema], path: str) -> AnswerSchema:
    typed = [option for option in options if not pa.types.is_null(option.type)] or options
    if {option.type for option in typed} == {pa.int64(), pa.float64()}:
        typed = [option for option in typed if option.type == pa.float64()]
    if len({option.type for option in typed}) > 1:
        raise _refusal(path, "has several types")
    return options[0] if len(options) == 1 else typed[0]._replace(enforced={"anyOf": [o.enforced for o in options]})


def _number(schema: dict[str, Any], name: str | list[int]) -> AnswerSchema:
    if isinstance(name, list):
        precision, scale = name
        step, context = Decimal(1).scaleb(-scale), Context(prec=precision)
        decimal = pa.decimal128(precision, scale)
        return AnswerSchema(decimal, schema, lambda value: Decimal(value).quantize(step, context=context))
    arrow_type = pa.type_for_alias(name)
    if pa.types.is_floating(arrow_type):
        largest = float(np.finfo(arrow_type.to_pandas_dtype()).max)
        return AnswerSchema(arrow_type, schema, lambda value: _float(value, largest))
    limits = np.iinfo(arrow_type.to_pandas_dtype())
    least, most = max(int(limits.min), -_LONGEST_INTEGER), min(int(limits.max), _LONGEST_INTEGER)
    bounds = {"minimum": max(schema.get("minimum", least), least), "maximum": min(schema.get("maximum", most), most)}
    return AnswerSchema(arrow_type, schema | bounds, int)


def _float(value: Decimal | int, largest: float) -> float:
    if not math.fabs(value) <= largest:
        raise OverflowError
    return float(value)


def _text(schema: dict[str, Any]) -> AnswerSchema:
    if schema.get("format") == "date":
        return AnswerSchema(pa.date32(), schema, date.fromisoformat)
    if schema.get("format") == "date-time":
        return AnswerSchema(pa.timestamp("us", "UTC"), schema, _timestamp)
    return AnswerSchema(pa.string(), schema, _string)


def _timestamp(text: str) -> datetime:
    """Where Spark goes through pandas, a time that nanoseconds cannot count would fail the whole job."""
    time = datetime.fromisoformat(text.upper())
    if not 1678 <= time.year <= 2261:
        raise OverflowError
    return time


def _string(value: str) -> str:
    value.encode()  # JSON can spell half of a surrogate pair, which Arrow cannot hold.
    return value


def _refusal(path: str, fault: str) -> OptionError:
    return OptionError(
        f"{path} {fault}, which a Spark column cannot hold. Give it one type: a string, a number, a boolean, a date, "
        "an array with items, or an object with properties."
    )
