"""Runs any TensorRT engine on Arrow columns: a row is one sample, without the batch axis."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkinfer.backends.tensorrt.engine import Engine
from sparkinfer.backends.tensorrt.tensors import Shape, Tensor
from sparkinfer.errors import OptionError, RowError
from sparkinfer.logs import warn_once
from sparkinfer.runner.counters import Counters
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import list_array

_BATCH_BYTES = 16 << 20


def output_type(outputs: Sequence[Tensor]) -> pa.DataType:
    types = []
    for tensor in outputs:
        # Spark has no half floats and no unsigned integers.
        kind = pa.from_numpy_dtype({"float16": np.float32, "uint8": np.int16}.get(tensor.dtype.name, tensor.dtype))
        for _ in tensor.shape[1:]:
            kind = pa.list_(kind)
        types.append((tensor.name, kind))
    return types[0][1] if len(types) == 1 else pa.struct(types)


@dataclass
class EngineRunner:
    engine: Engine
    result_type: pa.DataType
    max_rows: int | None
    raises: bool
    """Whether a row that fails raises, or is null."""
    counters: Counters

    def run(self, columns: Sequence[pa.Array]) -> pa.Array:
        inputs, kind = self.engine.inputs, self.result_type
        if len(columns) != len(inputs):
            names = ", ".join(tensor.name for tensor in inputs)
            raise OptionError(f"The engine takes the columns ({names}), but was given {len(columns)}.")
        rows: list[Any] = list(zip(*map(_samples, columns, inputs), strict=True))
        started = []
        for chosen in self._batches(rows):
            feeds = {tensor.name: np.stack([rows[row][i] for row in chosen]) for i, tensor in enumerate(inputs)}
            started.append((chosen, time.perf_counter(), self.engine.start(feeds)))

        # Each row points into the results, of which the first is null.
        results = [pa.array([{} if pa.types.is_struct(kind) else None], kind)]
        slots, stored, done = np.zeros(len(rows), np.int64), 1, 0.0
        for chosen, began, wait in started:
            outputs, count = wait(), len(chosen)
            self.counters.count_batch(time.perf_counter() - max(began, done), 0, 0)
            if any(values.shape[:1] != (count,) for values in outputs.values()):
                raise OptionError("The engine's outputs need a first axis that counts rows. Export it with one.")
            finite = np.all([np.isfinite(v).reshape(count, -1).all(axis=1) for v in outputs.values()], axis=0)
            self._fail(int((~finite).sum()), "The engine gave NaN or infinity. Build it in float32.")
            slots[chosen] = np.where(finite, np.arange(stored, stored + count), 0)
            results.append(_result(outputs, kind))
            stored, done = stored + count, time.perf_counter()
        self.counters.rows += len(rows)
        return pa.concat_arrays(results).take(slots)

    def _batches(self, rows: list[Any]) -> Iterator[list[int]]:
        """Rows of one shape run together."""
        groups: dict[tuple[Shape, ...], list[int]] = defaultdict(list)
        for row, values in enumerate(rows):
            if any(value is None for value in values):
                self.counters.nulls += 1
            elif cause := next((value for value in values if isinstance(value, str)), None):
                self._fail(1, cause)
            else:
                groups[tuple(value.shape for value in values)].append(row)
        for shapes, group in groups.items():
            named = list(zip(self.engine.inputs, shapes, strict=True))
            if any(all(p[tensor.name].holds((1, *shape), 1) for tensor, shape in named) for p in self.engine.profiles):
                step = self.max_rows or max(_BATCH_BYTES // (4 * sum(map(math.prod, shapes)) or 1), 1)
                yield from (group[start : start + step] for start in range(0, len(group), step))
            else:
                self._fail(len(group), f"A row of the shapes {list(shapes)} is outside the engine's profiles.")

    def _fail(self, count: int, cause: str) -> None:
        if not count:
            return
        if self.raises:
            raise RowError(f"{cause} To go on without such rows, pass on_error='null'.")
        self.counters.failures += count
        warn_once("engine rows", f"Some rows failed and have no result. The first: {cause}")


def _samples(column: pa.Array, tensor: Tensor) -> list[Array | str | None]:
    """For each row its tensor; or None for a null; or the reason that it is no tensor."""
    depth, leaf = 0, column.type
    while pa.types.is_list(leaf) or pa.types.is_large_list(leaf):
        depth, leaf = depth + 1, leaf.value_type
    if not any(
        test(leaf) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
    ):
        raise OptionError(f"The engine's input {tensor.name!r} needs arrays of numbers, not {column.type}.")
    return [_sample(column.slice(row, 1), depth, tensor) for row in range(len(column))]


def _sample(values: pa.Array, depth: int, tensor: Tensor) -> Array | str | None:
    if values.null_count:
        return None
    shape = []
    for _ in range(depth):
        sizes = set(values.value_lengths().to_pylist())
        values = values.flatten()
        if len(sizes) != 1 or values.null_count:
            return f"A row of {tensor.name!r} is ragged, or holds a null."
        shape.append(sizes.pop())
    sample: Array = values.to_numpy(zero_copy_only=False)
    if depth == len(tensor.shape) - 1:
        return sample.reshape(shape)
    if depth <= 1:  # A flat array stands for a tensor of any rank.
        with suppress(ValueError):
            return sample.reshape(tensor.shape[1:])
    return f"A row of {tensor.name!r} has the shape {shape}, and the engine takes {list(tensor.shape[1:])}."


def _result(outputs: dict[str, Array], kind: pa.DataType) -> pa.Array:
    if not pa.types.is_struct(kind):
        if len(outputs) > 1:
            raise OptionError(f"The engine has the outputs {list(outputs)}. Pass a struct of them as schema.")
        return _nested(next(iter(outputs.values())), kind)
    if unknown := [field.name for field in kind if field.name not in outputs]:
        raise OptionError(f"schema names {unknown}, but the engine's outputs are {list(outputs)}.")
    return pa.StructArray.from_arrays([_nested(outputs[f.name], f.type) for f in kind], fields=list(kind))


def _nested(values: Array, kind: pa.DataType) -> pa.Array:
    """The innermost list of `kind` takes all the axes that are left."""
    if not pa.types.is_list(kind):
        if values.size != len(values):
            raise OptionError(f"The engine gives {list(values.shape[1:])} values a row. Pass an array as schema.")
        return pa.array(values.ravel().astype(np.float32) if values.dtype == np.float16 else values.ravel()).cast(kind)
    if not pa.types.is_list(kind.value_type) or values.ndim == 1:
        values = values.reshape(len(values), -1)
    inner = _nested(values.reshape(-1, *values.shape[2:]), kind.value_type)
    return list_array(inner, np.full(len(values), values.shape[1])).cast(kind)
