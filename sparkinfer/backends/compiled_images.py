"""Runs a vision model that is a compiled graph of pixels: our own export, or one that the user brings."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from sparkinfer.backends import probe
from sparkinfer.backends.base import BatchLimits, LoadedModel, Request, Setup
from sparkinfer.backends.compiled import OUTPUT, USER_FILE, USER_TOLERANCE
from sparkinfer.backends.reference import reference_outputs
from sparkinfer.errors import EngineError
from sparkinfer.models.image_processor import PIXELS
from sparkinfer.models.outputs import Output
from sparkinfer.sequences import Array
from sparkinfer.tensors import Arrays, Shape, Tensors, TensorSpec

GPU_BATCH_IMAGES = 64
_CPU_BATCH_IMAGES = 4

_Reader = Callable[[Arrays], Array]


class Graph(Protocol):
    @property
    def inputs(self) -> Sequence[TensorSpec]: ...

    def start(self, feeds: Arrays) -> Callable[[], Arrays]: ...

    def close(self) -> None: ...


class CompiledImageEncoder(LoadedModel[Tensors]):
    pads = False

    def __init__(self, setup: Setup, graph: Graph, precision: str) -> None:
        self._setup, self._graph, self.precision = setup, graph, precision
        self._read: _Reader = lambda outputs: outputs[OUTPUT]

    def limits(self, request: Request) -> BatchLimits:
        placement = self._setup.placement
        return BatchLimits(None, _CPU_BATCH_IMAGES * placement.threads if placement.gpu is None else GPU_BATCH_IMAGES)

    def start(self, batch: Tensors, request: Request) -> Callable[[], Array]:
        wait = self._submit(batch)
        return lambda: self._read(wait()).astype(np.float32)

    def check(self) -> None:
        """Refuses a graph that does not answer as the model does, and finds which output is the model's."""
        try:
            self._check()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._graph.close()

    def _submit(self, batch: Tensors) -> Callable[[], Arrays]:
        return self._graph.start({self._graph.inputs[0].name: batch.stacked()[PIXELS]})

    def _check(self) -> None:
        assert self._setup.built_for is not None
        batch = probe.probe_media(self._setup.model)
        self._check_shape(batch.stacked()[PIXELS].shape[1:])
        outputs, expected = self._submit(batch)(), reference_outputs(self._setup, batch, self._setup.built_for)
        readers = [reader for name, values in outputs.items() for reader in self._readers(name, values.ndim)]
        distances = [probe.distance(reader(outputs), expected) for reader in readers]
        if min(distances, default=np.inf) > probe.TOLERANCES.get(self.precision, USER_TOLERANCE):
            fix = "Pass precision='float32', or backend='auto'."
            if USER_FILE in self._setup.files:
                fix = "Pass the model that the engine was built from, with the same pooling, or build the engine again."
            raise EngineError(f"On sample images, the {self.backend} engine's outputs are not the model's. {fix}")
        self._read = readers[int(np.argmin(distances))]

    def _check_shape(self, wanted: Shape) -> None:
        shapes = [tensor.shape[1:] for tensor in self._graph.inputs]
        if [len(shape) for shape in shapes] != [3] or any(
            a not in (-1, b) for a, b in zip(*shapes, wanted, strict=True)
        ):
            raise EngineError(
                f"The engine's inputs are shaped {shapes} for each row, and this model's images {wanted}. Export it "
                f"with {PIXELS} alone, or run it on array columns with tensorrt_udf."
            )

    def _readers(self, name: str, axes: int) -> list[_Reader]:
        """The ways in which this output could be the model's. Most published graphs end at the hidden states."""
        spec = self._setup.model.spec
        if spec.output is not Output.VECTOR or name == OUTPUT:
            return [lambda outputs: outputs[name]]
        import torch

        from sparkinfer.backends.pooling import Pooler
        from sparkinfer.models.patch_pooling import as_tokens, pool_patches

        finish = Pooler(self._setup.model).finish

        def pooled(mode: str) -> _Reader:
            return lambda outputs: finish(pool_patches(as_tokens(torch.from_numpy(outputs[name])), [mode])).numpy()

        return list(map(pooled, ("cls", "mean", "max"))) if 2 <= axes <= 4 else []
