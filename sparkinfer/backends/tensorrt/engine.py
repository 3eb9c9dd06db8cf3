"""A TensorRT engine as a function from named arrays to named arrays."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from sparkinfer.backends.tensorrt import library, profiles
from sparkinfer.backends.tensorrt.cuda import Gpu, Stream
from sparkinfer.backends.tensorrt.launcher import Launcher
from sparkinfer.backends.tensorrt.native import NativeEngine
from sparkinfer.backends.tensorrt.profiles import Profile, SubBatch
from sparkinfer.errors import DeviceError, EngineError
from sparkinfer.sequences import Array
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
            native = NativeEngine(trt, stream)
            resources.callback(native.close)
            native.load(path)
            self._launcher = Launcher(native)
            resources.callback(self._launcher.close)
            # An engine that cannot run here fails now, rather than on the first batch.
            self._launcher.reshape(0, {name: limits.opt for name, limits in native.profiles[0].items()})
            self._close = weakref.finalize(self, _release, self._gpu, resources.pop_all())
        self.inputs = native.inputs
        self.outputs = native.outputs
        self.profiles = native.profiles

    def start(self, feeds: Mapping[str, Array], only_profile: int | None = None) -> Callable[[], Arrays]:
        """Queue a batch, and return a function that waits for its outputs.

        Any number of batches may be started before one is collected, and collected in any order. The feeds
        are copied before this returns; those that the engine does not take are ignored. A batch with more
        or fewer rows than the profiles allow is split or padded. `only_profile` rules out the others.
        Raises MemoryError if the GPU is full.
        """
        if not self._close.alive:
            raise EngineError("The engine is closed. Load it again.")
        arrays = profiles.cast(feeds, self.inputs)
        shapes = {name: array.shape for name, array in arrays.items()}
        self._gpu.select()
        allowed = {index: ranges for index, ranges in enumerate(self.profiles) if only_profile in (None, index)}
        profile = profiles.tightest(allowed, shapes)
        if profile is None:
            return self._start_in_parts(arrays, shapes, allowed)
        return self._launcher.start(profile, arrays)

    def _start_in_parts(
        self, arrays: Arrays, shapes: Mapping[str, Shape], allowed: Mapping[int, Profile]
    ) -> Callable[[], Arrays]:
        names = profiles.inputs_with_rows(self.inputs)
        started = []
        for part in profiles.split(allowed, shapes, names):
            feeds = {name: part.take(array) if name in names else array for name, array in arrays.items()}
            started.append((part, self._launcher.start(part.profile, feeds)))
        # Where the rows vary, an output of fixed length is not one of rows, even if the numbers agree.
        rows_vary = any(tensor.shape[:1] == (-1,) for tensor in self.inputs)
        fixed = {tensor.name for tensor in self.outputs if rows_vary and tensor.shape[:1] != (-1,)}
        return lambda: _join([(part, collect()) for part, collect in started], fixed)

    def close(self) -> None:
        """Free everything on the GPU. Batches that were started can still be collected."""
        self._close()


def _join(parts: list[tuple[SubBatch, Arrays]], fixed: set[str]) -> Arrays:
    joined = {}
    for name, first in parts[0][1].items():
        if name in fixed or any(outputs[name].shape != (part.rows, *first.shape[1:]) for part, outputs in parts):
            raise EngineError(
                f"The engine's output {name!r} does not have a row for each input row, so a batch cannot be "
                "split or padded. Pass a number of rows that the engine's profile allows."
            )
        joined[name] = np.concatenate([outputs[name][: part.stop - part.start] for part, outputs in parts])
    return joined


def _release(gpu: Gpu, resources: ExitStack) -> None:
    with suppress(DeviceError):
        gpu.select()
    resources.close()
