"""Reads the data in a joblib pickle without importing or calling anything that it names."""

import math
import pickle
from types import SimpleNamespace
from typing import Any, BinaryIO, ClassVar

import numpy as np

from sparkinfer.sequences import Array


class Record:
    """Stands for an object of any class, and for the result of any function."""

    kind: ClassVar[str]
    """The name of that class or function."""
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def load(file: BinaryIO) -> Any:
    """The `state` of an array's record is the array."""

    class ArrayRecord(Record):
        def __setstate__(self, state: Any) -> None:
            self.state = _read_array(file, state)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type:
            return type("Record", (ArrayRecord if name == "NumpyArrayWrapper" else Record,), {"kind": name})

    # joblib puts each array's bytes right after its description. Without `peek`, the unpickler does not read ahead.
    return Unpickler(SimpleNamespace(read=file.read, readline=file.readline)).load()


def _read_array(file: BinaryIO, description: dict[str, Any]) -> Array:
    code, byte_order = description["dtype"].arguments[0], description["dtype"].state[1]
    if code.startswith("O"):
        return np.array(load(file).state[-1], object)
    if description.get("numpy_array_alignment_bytes"):
        file.read(file.read(1)[0])
    dtype, shape = np.dtype(byte_order + code), description["shape"]
    return np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape, order=description["order"])
