"""Runs any TensorRT engine on Arrow columns: a row is one sample, without the batch axis."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence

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
        kind = pa.from_numpy_dtype(
            {"float16": np.float32, "uint8": np.int16}.get(tensor.dtype.name, tensor.dtype)
        )
        for _ in tensor.shape[1:]:
            kind = pa.list_(kind)
        types.append((tensor.name, kind))
    return types[0][1] if len(types) == 1 else pa.struct(types)


def run_engine(
    engine: Engine,
    columns: Sequence[pa.Array],
    kind: pa.DataType,
    max_rows: int | None,
    raises: bool,
    counters: Counters,
) -> pa.Array:
    """Rows of one shape run together. A row that fails raises or, without `raises`, is null."""
    if len(columns) != len(engine.inputs):
        names = ", ".join(tensor.name for tensor in engine.inputs)
        raise OptionError(f"The engine takes the columns ({names}), but was given {len(columns)}.")
    count = len(columns[0])
    samples = [_samples(column, tensor) for column, tensor in zip(columns, engine.inputs, strict=True)]
    groups: dict[tuple[Shape, ...], list[int]] = defaultdict(list)
    failures: list[str] = []
    for row, values in enumerate(zip(*samples, strict=True)):
        if any(value is None for value in values):
            counters.nulls += 1
        elif cause := next((value for value in values if isinstance(value, str)), None):
            failures.append(cause)
        else:
            groups[tuple(value.shape for value in values)].append(row)  # type: ignore[union-attr]
    started = []
    for shapes, rows in groups.items():
        names = [tensor.name for tensor in engine.inputs]
        if not any(
            all(p[n].holds((1, *s), 1) for n, s in zip(names, shapes, strict=True)) for p in engine.profiles
        ):
            failures += [f"A row of the shapes {list(shapes)} is outside the engine's profiles."] * len(rows)
            continue
        step = max_rows or max(_BATCH_BYTES // (4 * sum(map(math.prod, shapes)) or 1), 1)
        for batch in (rows[start : start + step] for start in range(0, len(rows), step)):
            feeds = {n: np.stack([s[row] for row in batch]) for n, s in zip(names, samples, strict=True)}  # type: ignore[misc]
            started.append((np.array(batch), time.perf_counter(), engine.start(feeds)))

    results, slots = [pa.array([{} if pa.types.is_struct(kind) else None], kind)], np.zeros(count, np.int64)
    stored, done = 1, 0.0
    for batch, began, wait in started:
        outputs = wait()
        counters.count_batch(time.perf_counter() - max(began, done), 0, 0)
        done = time.perf_counter()
        if any(values.shape[:1] != batch.shape for values in outputs.values()):
            raise OptionError("The engine's outputs need a first axis that counts rows. Export it with one.")
        finite = np.all(
            [np.isfinite(v).reshape(len(batch), -1).all(axis=1) for v in outputs.values()], axis=0
        )
        failures += ["The engine gave NaN or infinity. Build it in float32."] * int((~finite).sum())
        slots[batch] = np.where(finite, np.arange(stored, stored + len(batch)), 0)
        results.append(_result(outputs, kind))
        stored += len(batch)
    if failures and raises:
        raise RowError(f"{failures[0]} To go on without such rows, pass on_error='null'.")
    counters.rows += count
    counters.failures += len(failures)
    if failures:
        warn_once("engine rows", f"Some rows failed and have no result. The first: {failures[0]}")
    return pa.concat_arrays(results).take(slots)


def _samples(column: pa.Array, tensor: Tensor) -> list[Array | str | None]:
    """For each row its tensor; or None for a null; or the reason that it is no tensor."""
    depth, leaf = 0, column.type
    while pa.types.is_list(leaf) or pa.types.is_large_list(leaf):
        depth, leaf = depth + 1, leaf.value_type
    if not any(
        test(leaf)
        for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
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
    try:
        # A flat array stands for a tensor of any rank.
        return sample.reshape(
            shape if depth == len(tensor.shape) - 1 else tensor.shape[1:] if depth <= 1 else -2
        )
    except ValueError:
        return (
            f"A row of {tensor.name!r} has the shape {shape}, and the engine takes {list(tensor.shape[1:])}."
        )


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
            raise OptionError(
                f"The engine gives {list(values.shape[1:])} values a row. Pass an array as schema."
            )
        return pa.array(
            values.ravel().astype(np.float32) if values.dtype == np.float16 else values.ravel()
        ).cast(kind)
    if not pa.types.is_list(kind.value_type) or values.ndim == 1:
        values = values.reshape(len(values), -1)
    inner = _nested(values.reshape(-1, *values.shape[2:]), kind.value_type)
    return list_array(inner, np.full(len(values), values.shape[1])).cast(kind)
