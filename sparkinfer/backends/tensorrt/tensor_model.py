"""Runs any engine on batches of named tensors."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from sparkinfer.backends.base import BatchLimits, LoadedModel, Request
from sparkinfer.backends.tensorrt.engine import Engine
from sparkinfer.errors import EngineError, EngineInputError, RowError
from sparkinfer.sequences import Array
from sparkinfer.tensors import TensorInput, Tensors

_BATCH_VALUES = 4 << 20
"""16 MB of float32."""


class TensorModel(LoadedModel[Tensors]):
    backend = "tensorrt"
    precision = "as built"
    pads = False

    def __init__(self, file: Path, gpu: int) -> None:
        self._engine = Engine(file, gpu)
        profile = self._engine.profiles[0]
        self.tensor_inputs = [
            TensorInput(spec.name, spec.shape[1:], profile[spec.name].opt[1:]) for spec in self._engine.inputs
        ]

    def limits(self, request: Request) -> BatchLimits:
        return BatchLimits(_BATCH_VALUES)

    def start(self, batch: Tensors, request: Request) -> Callable[[], Array]:
        try:
            wait = self._engine.start(batch.stacked())
        except EngineInputError as error:
            raise RowError(str(error)) from None

        def collect() -> Array:
            outputs = wait()
            if any(values.shape[:1] != (len(batch),) for values in outputs.values()):
                raise EngineError("The engine's outputs need a first axis that counts rows. Export it with one.")
            rows = zip(*outputs.values(), strict=True)
            return np.fromiter((dict(zip(outputs, row, strict=True)) for row in rows), object)

        return collect

    def close(self) -> None:
        self._engine.close()
