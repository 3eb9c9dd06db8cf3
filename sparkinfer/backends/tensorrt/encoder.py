"""Runs an encoder on a TensorRT engine, which is built on this node if the user did not bring one."""

from collections.abc import Callable, Sequence
from pathlib import Path

from sparkinfer.backends.base import BatchLimits, Request, Setup
from sparkinfer.backends.compiled import USER_FILE, CompiledEncoder
from sparkinfer.backends.onnx.encoder import MODEL_FILE
from sparkinfer.backends.onnx.prepare import ENGINE_FILE
from sparkinfer.backends.tensorrt import builder, library
from sparkinfer.backends.tensorrt.cuda import Gpu
from sparkinfer.backends.tensorrt.engine import Engine
from sparkinfer.backends.tensorrt.tensors import Profile, ShapeRange
from sparkinfer.errors import EngineError
from sparkinfer.logs import log
from sparkinfer.models.cache import Store, key_of
from sparkinfer.models.filesystem import node_folder
from sparkinfer.sequences import Sequences
from sparkinfer.tensors import Arrays

_BATCH_TOKENS = 32768


class TensorRTEncoder(CompiledEncoder):
    backend = "tensorrt"

    def __init__(self, setup: Setup, file: Path) -> None:
        self._engine = engine = Engine(file, setup.placement.gpu or 0)
        try:
            if any(len(tensor.shape) != 2 for tensor in engine.inputs):
                raise EngineError("The engine's inputs are not batches of token ids. Run it with tensorrt_udf.")
            ranges = [profile[engine.inputs[0].name] for profile in engine.profiles]
            super().__init__(setup, [t.name for t in engine.inputs], [(r.min[1], r.max[1]) for r in ranges])
        except BaseException:
            engine.close()
            raise
        self.precision = "as built" if USER_FILE in setup.files else setup.precision

    def limits(self, request: Request) -> BatchLimits:
        return BatchLimits(_BATCH_TOKENS, None if self._spec.ignores_padding else 1)

    def submit(self, feeds: Arrays) -> Callable[[], Arrays]:
        return self._engine.start(feeds)

    def padded_width(self, batch: Sequences) -> int:
        """Rounded up, so that the tensor cores' tiles are full and small shapes recur as CUDA graphs."""
        assert self.max_length is not None
        longest = int(batch.lengths.max())
        step = 1 if not self._spec.ignores_padding else 8 if len(batch) > 8 else 32
        return self.width(min(-(-longest // step) * step, self.max_length))

    def check(self) -> None:
        try:
            super().check()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._engine.close()


def load(setup: Setup) -> TensorRTEncoder:
    if USER_FILE not in setup.files:
        return TensorRTEncoder(setup, _built(setup, setup.files["onnx"]))
    folder = setup.files[USER_FILE]
    backend = TensorRTEncoder(setup, _built(setup, folder) if (folder / MODEL_FILE).exists() else folder / ENGINE_FILE)
    backend.check()
    return backend


def text_profiles(onnx_file: Path, window: int) -> list[Profile]:
    """One profile for single rows, and one for each band of lengths with as many rows as a batch can have."""
    import onnx

    graph = onnx.load(onnx_file, load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    shapes = {
        tensor.name: [axis.dim_value if axis.dim_value > 0 else None for axis in tensor.type.tensor_type.shape.dim]
        for tensor in graph.input
        if tensor.name not in weights
    }
    varying = {name: shape for name, shape in shapes.items() if None in shape}
    if any(len(shape) != 2 for shape in varying.values()):
        raise EngineError(f"The inputs {varying} are not batches of token ids. Give build_engine their shapes.")
    bands = [((1, min(32, window)), (8, min(128, window)))]
    for length in sorted({min(64, window), window}):
        rows = max(_BATCH_TOKENS // length, 1)
        bands.append(((rows, max(length // 2, 1)), (rows, length)))
    return [{name: _range(shape, (1, 1), *band) for name, shape in varying.items()} for band in bands]


def _range(declared: Sequence[int | None], *bounds: tuple[int, int]) -> ShapeRange:
    return ShapeRange(*(tuple(fixed or size for fixed, size in zip(declared, b, strict=True)) for b in bounds))


def build_for(gpu: int, onnx_file: Path, profiles: Sequence[Profile]) -> bytes:
    timings = node_folder() / f"{key_of('timings', library.load().version)}-{gpu}.cache"
    return builder.build(onnx_file, profiles, timing_cache=timings, gpu=gpu)


def _built(setup: Setup, onnx_folder: Path) -> Path:
    """The engine for this export, TensorRT and model of GPU. A new one is kept only if it passes the check."""
    assert setup.built_for is not None
    gpu, window = setup.placement.gpu or 0, setup.built_for.window
    # The folder above an entry is named by its key, which covers the model and the precision.
    key = key_of("tensorrt", onnx_folder.parent.name, window, _BATCH_TOKENS, library.load().version, Gpu(gpu).name())

    def write(folder: Path) -> None:
        log.info("Building a TensorRT engine, which can take minutes. This node keeps it.")
        source = onnx_folder / MODEL_FILE
        (folder / ENGINE_FILE).write_bytes(build_for(gpu, source, text_profiles(source, window)))
        backend = TensorRTEncoder(setup, folder / ENGINE_FILE)
        backend.check()
        backend.close()

    return Store.of_node().get(key, write) / ENGINE_FILE
