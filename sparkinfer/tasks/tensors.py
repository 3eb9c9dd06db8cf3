"""Any engine on array columns: a row is one sample, without the batch axis."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from sparkinfer.errors import OptionError
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model
from sparkinfer.options import Options
from sparkinfer.sequences import Array, starts_of
from sparkinfer.tasks.base import Columns, Encoded, Refusal, Task, list_array
from sparkinfer.tensors import Arrays, Shape, TensorInput, Tensors, TensorSpec

_NOT_FINITE = "The engine gave NaN or infinity. Build it in float32."
_WIDER_IN_SPARK = {"float16": np.float32, "uint8": np.int16}
"""Spark has no half floats and no unsigned integers."""


def output_type(outputs: Sequence[TensorSpec]) -> pa.DataType:
    """The type of a row's result: the one output, or a struct of several."""
    fields = [(spec.name, _array_type(spec.dtype, len(spec.shape) - 1)) for spec in outputs]
    return fields[0][1] if len(fields) == 1 else pa.struct(fields)


class TensorTask(Task[None]):
    name = "tensorrt"
    output = Output.TENSORS
    reads = "array"
    signatures: tuple[tuple[str, ...], ...] = ()

    def __init__(self, model: Model, options: Options, result_type: pa.DataType) -> None:
        super().__init__(model, options)
        self.result_type = result_type
        self._inputs: Sequence[TensorInput] = ()

    def fit_to(self, max_length: int | None, tensor_inputs: Sequence[TensorInput]) -> None:
        self._inputs = tensor_inputs
        self.signatures = (tuple(tensor.name for tensor in tensor_inputs),)

    def known_good(self, width: int) -> Columns:
        ones = [np.ones((1, *tensor.usual_shape), np.int8) for tensor in self._inputs]
        return [_to_arrow(values, _array_type(values.dtype, values.ndim - 1)) for values in ones]

    def encode(self, columns: Columns) -> Encoded[None]:
        flattened = [_flatten(column, tensor.name) for column, tensor in zip(columns, self._inputs, strict=True)]
        groups = _rows_by_shape(flattened)
        stacks: list[Arrays] = []
        causes: dict[int, str] = {}
        for rows in groups:
            try:
                named = zip(self._inputs, flattened, strict=True)
                stacks.append({tensor.name: column.stack(rows, tensor) for tensor, column in named})
            except Refusal as refusal:
                causes |= refusal.causes
        if causes:
            raise Refusal(causes)
        return Encoded.one_for_each_row(Tensors.of(stacks, groups), None)

    def decode(self, encoded: Encoded[None], outputs: Array) -> pa.Array:
        groups: dict[tuple[Shape, ...], list[int]] = defaultdict(list)
        for row, output in enumerate(outputs):
            groups[tuple([values.shape for values in output.values()])].append(row)
        results = []
        for rows in groups.values():
            members = outputs[rows]
            stack = {name: np.array([output[name] for output in members]) for name in members[0]}
            for values in stack.values():
                broken = ~np.isfinite(values).reshape(len(rows), -1).all(axis=1)
                values[broken] = 0  # Which any schema can hold.
                encoded.failures |= dict.fromkeys(compress(rows, broken), _NOT_FINITE)
            results.append(self._results(stack))
        if len(results) == 1:
            return results[0]
        return pa.concat_arrays(results).take(np.argsort(np.concatenate(list(groups.values()))))

    def _results(self, outputs: Arrays) -> pa.Array:
        kind = self.result_type
        if not pa.types.is_struct(kind):
            if len(outputs) > 1:
                raise OptionError(f"The engine has the outputs {list(outputs)}. Pass a struct of them as schema.")
            return _to_arrow(next(iter(outputs.values())), kind)
        if unknown := [field.name for field in kind if field.name not in outputs]:
            raise OptionError(f"schema names {unknown}, but the engine's outputs are {list(outputs)}.")
        children = [_to_arrow(outputs[field.name], field.type) for field in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind))


class _FlatColumn(NamedTuple):
    values: Array
    """The numbers of all rows, end to end."""
    starts: Array
    shapes: Array
    """For each row, the length of its arrays at each depth."""

    def stack(self, rows: Array, tensor: TensorInput) -> Array:
        """These rows, which have one shape, as the engine takes them."""
        shape = self.shapes[rows[0]].tolist()
        size = math.prod(shape)
        stacked: Array = self.values  # Usually all rows have one shape, and nothing is copied.
        if len(rows) < len(self.starts):
            stacked = sliding_window_view(self.values, size)[self.starts[rows]]
        stacked = stacked.reshape(len(rows), size)
        if len(shape) == len(tensor.shape):
            return stacked.reshape(len(rows), *shape)
        if len(shape) <= 1:  # A flat array stands for a tensor of any rank.
            with suppress(ValueError):
                return stacked.reshape(len(rows), *tensor.shape)
        cause = f"A row of {tensor.name!r} has the shape {shape}, and the engine takes {list(tensor.shape)}."
        raise Refusal(dict.fromkeys(rows.tolist(), cause))


def _flatten(column: pa.Array, name: str) -> _FlatColumn:
    """Descends through the nested arrays, a whole depth at a time."""
    rows = np.arange(len(column))
    counts = np.ones(len(rows), np.int64)  # Of each row's items at this depth.
    shapes = np.zeros((len(rows), 0), np.int64)
    malformed = np.zeros(len(rows), bool)
    items = column
    while pa.types.is_list(items.type) or pa.types.is_large_list(items.type):
        owners = rows.repeat(counts)
        lengths = items.value_lengths().fill_null(0).to_numpy()
        axis = np.zeros(len(rows), np.int64)
        axis[owners] = lengths  # One length from each row, which its others must equal.
        malformed[owners[lengths != axis[owners]]] = True
        shapes = np.column_stack([shapes, axis])
        counts = np.bincount(owners, lengths, len(rows)).astype(np.int64)
        items = items.flatten()
        if items.null_count:
            malformed[rows.repeat(counts)[items.is_null().to_numpy(zero_copy_only=False)]] = True
    if malformed.any():
        raise Refusal(dict.fromkeys(rows[malformed].tolist(), f"A row of {name!r} is ragged, or holds a null."))
    values = items.to_numpy(zero_copy_only=False) if len(items) else np.empty(0, np.int8)
    return _FlatColumn(values, starts_of(counts), shapes)


def _rows_by_shape(columns: Sequence[_FlatColumn]) -> list[Array]:
    shapes = np.hstack([column.shapes for column in columns])
    if (shapes == shapes[0]).all():
        return [np.arange(len(shapes))]
    order = np.lexsort(shapes.T)
    changes = np.diff(shapes[order], axis=0).any(axis=1)
    return np.split(order, np.flatnonzero(changes) + 1)


def _array_type(dtype: np.dtype[np.generic], depth: int) -> pa.DataType:
    kind = pa.from_numpy_dtype(_WIDER_IN_SPARK.get(dtype.name, dtype))
    for _ in range(depth):
        kind = pa.list_(kind)
    return kind


def _to_arrow(values: Array, kind: pa.DataType) -> pa.Array:
    """The innermost list of `kind` takes all the axes that are left."""
    if not pa.types.is_list(kind):
        if values.size != len(values):
            raise OptionError(f"The engine gives {list(values.shape[1:])} values a row. Pass an array as schema.")
        numbers = values.ravel().astype(_WIDER_IN_SPARK.get(values.dtype.name, values.dtype), copy=False)
        try:
            return pa.array(numbers).cast(kind)
        except pa.ArrowException:
            raise OptionError(f"The engine's {values.dtype} output does not fit {kind}. Change schema.") from None
    if not pa.types.is_list(kind.value_type) or values.ndim == 1:
        values = values.reshape(len(values), -1)
    inner = _to_arrow(values.reshape(-1, *values.shape[2:]), kind.value_type)
    return list_array(inner, np.full(len(values), values.shape[1])).cast(kind)
