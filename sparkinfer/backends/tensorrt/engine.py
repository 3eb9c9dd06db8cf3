"""A TensorRT engine as a function from named arrays to named arrays."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparkinfer.backends.tensorrt import library, tensors
from sparkinfer.backends.tensorrt.cuda import Gpu, Stream
from sparkinfer.backends.tensorrt.executor import Executor
from sparkinfer.backends.tensorrt.plan import Plan
from sparkinfer.backends.tensorrt.tensors import Piece
from sparkinfer.errors import DeviceError, EngineError
from sparkinfer.tensors import Arrays, Shape


class Engine:
    """An engine file loaded on one GPU, for use by one thread at a time.

    `inputs` and `outputs` describe its tensors. `profiles` gives, for each profile, every input's range of
    shapes; an engine of fixed shapes has one profile.
    """

    def __init__(self, path: Path, gpu: int) -> None:
        trt = library.load()
        # This comes before any Runtime: one that is made without a driver crashes when it is destroyed.
        self._gpu = Gpu(gpu)
        with ExitStack() as resources:
            stream = Stream(self._gpu)
            resources.callback(stream.close)
            plan = Plan(trt, stream)
            resources.callback(plan.close)
            plan.load(path)
            self._executor = Executor(plan)
            resources.callback(self._executor.close)
            # An engine that cannot run here fails now, rather than on the first batch.
            self._executor.reshape(0, {name: limits.opt for name, limits in plan.profiles[0].items()})
            self._close = weakref.finalize(self, _release, self._gpu, resources.pop_all())
        self.inputs = plan.inputs
        self.outputs = plan.outputs
        self.profiles = plan.profiles

    def start(self, feeds: Mapping[str, NDArray[Any]]) -> Callable[[], Arrays]:
        """Queue a batch, and return a function that waits for its outputs.

        Any number of batches may be started before one is collected, and collected in any order. The feeds
        are copied before this returns; those that the engine does not take are ignored. A batch with more
        or fewer rows than the profiles allow is split or padded. Raises MemoryError if the GPU is full.
        """
        if not self._close.alive:
            raise EngineError("The engine is closed. Load it again.")
        arrays = tensors.cast(feeds, self.inputs)
        shapes = {name: array.shape for name, array in arrays.items()}
        self._gpu.select()
        profile = tensors.tightest(self.profiles, shapes)
        if profile is None:
            return self._start_in_pieces(arrays, shapes)
        return self._executor.start(profile, arrays)

    def _start_in_pieces(self, arrays: Arrays, shapes: Mapping[str, Shape]) -> Callable[[], Arrays]:
        names = tensors.batched(self.inputs)
        started = []
        for piece in tensors.split(self.profiles, shapes, names):
            feeds = {name: piece.of(array) if name in names else array for name, array in arrays.items()}
            started.append((piece, self._executor.start(piece.profile, feeds)))
        # Where the rows vary, an output of fixed length is not one of rows, even if the numbers agree.
        rows_vary = any(tensor.shape[:1] == (-1,) for tensor in self.inputs)
        fixed = {tensor.name for tensor in self.outputs if rows_vary and tensor.shape[:1] != (-1,)}
        return lambda: _join([(piece, collect()) for piece, collect in started], fixed)

    def close(self) -> None:
        """Free everything on the GPU. Batches that were started can still be collected."""
        self._close()


def _join(parts: list[tuple[Piece, Arrays]], fixed: set[str]) -> Arrays:
    joined = {}
    for name, first in parts[0][1].items():
        if name in fixed or any(part[name].shape != (piece.rows, *first.shape[1:]) for piece, part in parts):
            raise EngineError(
                f"The engine's output {name!r} does not have a row for each input row, so a batch cannot be "
                "split or padded. Pass a number of rows that the engine's profile allows."
            )
        joined[name] = np.concatenate([part[name][: piece.stop - piece.start] for piece, part in parts])
    return joined


def _release(gpu: Gpu, resources: ExitStack) -> None:
    with suppress(DeviceError):
        gpu.select()
    resources.close()
