"""The one wrapper that makes a computation on Arrow columns a Spark UDF."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, cast

import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, SparkSession, functions
from pyspark.sql.pandas.functions import pandas_udf
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type
from pyspark.sql.types import DataType

from sparkinfer.errors import OptionError
from sparkinfer.spark.driver_channel import DriverChannel

Batches = Iterator[Sequence[pa.Array]]
Compute = Callable[[Batches, Sequence[str]], Iterator[pa.Array]]
"""Takes a task's batches, and the columns' names: none, where the UDF was called from SQL."""
Prepare = Callable[[list[Column], list[str]], list[Column]]
"""Checks the columns of a call on the driver, given their names, and returns those to send."""

# Where Spark has Arrow UDFs, vectors and entity lists need not become Python objects.
ARROW_UDF = getattr(functions, "arrow_udf", None)


class ModelUdf(Protocol):
    """A Spark UDF that runs a model."""

    __name__: str
    model_info: dict[str, Any]
    returnType: DataType
    channel: DriverChannel

    def __call__(self, *columns: Column | str) -> Column: ...


class Call(NamedTuple):
    udf: ModelUdf
    columns: list[Column]


def call_of(column: Column) -> Call | None:
    """The call whose result `column` is. None for any other expression, and for a column that is only named."""
    return vars(column).get("_call")


def _name_of(column: Column) -> str:
    """Spark 4 prints a UDF's result as its own internals."""
    if call := call_of(column):
        return f"{call.udf.__name__}({', '.join(map(_name_of, call.columns))})"
    return str(column).removeprefix("Column<'").removesuffix("'>")


def wrap(
    name: str,
    result_type: pa.DataType,
    compute: Compute,
    prepare: Prepare,
    is_random: bool = False,
    **attributes: Any,
) -> ModelUdf:
    """Spark neither repeats nor moves a UDF that `is_random`, so a filter sees the draws that are kept."""

    def make(names: Sequence[str]) -> Any:
        # Spark reads the kind of a UDF from its type hints. Either kind takes any number of columns.
        def through_arrow(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
            return compute(map(_arrays, batches), names)

        def through_pandas(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
            return map(_to_pandas, compute(map(_arrays, batches), names))

        function = through_arrow if ARROW_UDF else through_pandas
        function.__name__ = name
        decorator: Any = ARROW_UDF or pandas_udf
        made = decorator(function, from_arrow_type(result_type))
        return made.asNondeterministic() if is_random else made

    # With the attributes of Spark's own UDF, which are what spark.udf.register reads.
    @functools.wraps(make(()))
    def udf(*columns: Column | str) -> Any:
        given = [functions.col(column) if isinstance(column, str) else column for column in columns]
        names = list(map(_name_of, given))
        sent = prepare(given, names)
        result = make([name[:80] for name in names])(*sent)
        if sent is not given:
            result = result.alias(f"{name}({', '.join(names)})")
        vars(result)["_call"] = Call(cast(ModelUdf, udf), given)
        return result

    vars(udf).update(attributes)
    return cast(ModelUdf, udf)


def arrow_type(schema: DataType | str) -> pa.DataType:
    """A Spark type, or its DDL with or without `struct<>` around the fields."""
    if not isinstance(schema, str):
        return to_arrow_type(schema)
    try:
        # The one way to parse DDL that every version has, classic and Connect.
        typed = SparkSession.active().range(0).select(functions.udf(lambda: None, schema)())
        return to_arrow_type(typed.schema[0].dataType)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise OptionError(f"Cannot read schema={schema!r} as Spark's DDL, in a running session: {cause}") from error


def _arrays(batch: Any) -> list[pa.Array]:
    arrays = []
    for column in batch if isinstance(batch, tuple) else (batch,):
        if isinstance(column, pd.DataFrame):
            column = pa.RecordBatch.from_pandas(column, preserve_index=False).to_struct_array()
        elif isinstance(column, pd.Series):
            column = _from_series(column)
        arrays.append(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column)
    return arrays


def _from_series(column: Any) -> Any:
    try:
        return pa.Array.from_pandas(column)
    except pa.ArrowInvalid:  # Among arrays of structs, Spark gives an empty one as an array of floats.
        return pa.array([None if array is None else list(array) for array in column])


def _to_pandas(results: pa.Array) -> Any:
    if pa.types.is_struct(results.type):
        fields = zip(results.type, results.flatten(), strict=True)
        return pd.DataFrame({field.name: _to_series(values) for field, values in fields})
    return _to_series(results)


def _to_series(values: pa.Array) -> Any:
    # pandas would turn integers into floats wherever there is a null.
    innermost = values
    while pa.types.is_list(innermost.type):
        innermost = innermost.flatten()
    loses_integers = pa.types.is_integer(innermost.type) and innermost.null_count
    plain = "struct" not in str(values.type) and not loses_integers
    return values.to_pandas() if plain else pd.Series(values.to_pylist(), dtype=object)
