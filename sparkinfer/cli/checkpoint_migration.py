"""Lets a checkpoint that version 0.1.0 began go on, with parts that match those that it has written."""

import json
import re
from dataclasses import replace

from pyspark.sql.types import StructType

from sparkinfer.cli.reading import OpenedInput

_DECIMAL = re.compile(r"decimal\(38,\d+\)")


def with_recorded_number_types(source: OpenedInput, recorded_columns: str) -> OpenedInput:
    """That version read as a double, or as a string, the JSON numbers that are now decimals."""
    schema = source.frame.schema
    around = map(re.escape, _DECIMAL.split(schema.simpleString()))
    found = re.fullmatch(f"(double|string|{_DECIMAL.pattern})".join(around), recorded_columns)
    if not found or recorded_columns == schema.simpleString():
        return source
    types = iter(found.groups())
    recorded = StructType.fromJson(json.loads(_DECIMAL.sub(lambda _: next(types), schema.json())))
    return replace(source, frame=source.frame.to(recorded), stream=lambda options: source.stream(options).to(recorded))
