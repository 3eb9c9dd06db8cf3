"""Runs an encoder on a TensorRT engine, which is built on this node if the user did not bring one."""

from collections.abc import Callable, Sequence
from pathlib import Path

from sparkinfer.backends.base import BatchLimits, Request, Setup
from sparkinfer.backends.compiled import USER_FILE, CompiledEncoder
from sparkinfer.backends.compiled_images import CompiledImageEncoder
from sparkinfer.backends.onnx.encoder import MODEL_FILE
from sparkinfer.backends.onnx.prepare import ENGINE_FILE
from sparkinfer.backends.tensorrt import builder, library
from sparkinfer.backends.tensorrt.cuda import Gpu
from sparkinfer.backends.tensorrt.default_profiles import default_profiles
from sparkinfer.backends.tensorrt.engine import Engine
from sparkinfer.backends.tensorrt.profiles import Profile
from sparkinfer.backends.tensorrt.text_profiles import BATCH_TOKENS, length_bands
from sparkinfer.errors import EngineError
from sparkinfer.logs import log
from sparkinfer.models.cache import Store, key_of
from sparkinfer.models.filesystem import node_folder
from sparkinfer.tensors import Arrays


class TensorRTEncoder(CompiledEncoder):
    backend = "tensorrt"

    def __init__(self, setup: Setup, file: Path) -> None:
        self._engine = engine = Engine(file, setup.placement.gpu or 0)
        try:
            if any(len(tensor.shape) != 2 for tensor in engine.inputs):
                raise EngineError("The engine's inputs are not batches of token ids. Run it with tensorrt_udf.")
            names = [tensor.name for tensor in engine.inputs]
            widths = [range(profile[names[0]].min[1], profile[names[0]].max[1] + 1) for profile in engine.profiles]
            super().__init__(setup, names, widths)
        except BaseException:
            engine.close()
            raise
        self.precision = _precision(setup)

    def limits(self, request: Request) -> BatchLimits:
        return BatchLimits(BATCH_TOKENS, None if self._spec.ignores_padding else 1)

    def submit(self, feeds: Arrays, profile: int | None) -> Callable[[], Arrays]:
        return self._engine.start(feeds, profile)

    def width_step(self, rows: int) -> int:
        """So that the tensor cores' tiles are full, and small shapes recur as CUDA graphs."""
        if not self._spec.ignores_padding:
            return 1
        return 8 if rows > 8 else 32

    def check(self) -> None:
        try:
            super().check()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._engine.close()


class TensorRTImageEncoder(CompiledImageEncoder):
    backend = "tensorrt"

    def __init__(self, setup: Setup, file: Path) -> None:
        super().__init__(setup, Engine(file, setup.placement.gpu or 0), _precision(setup))


def _precision(setup: Setup) -> str:
    return "as built" if USER_FILE in setup.files else setup.precision


def _open(setup: Setup, file: Path) -> TensorRTEncoder | TensorRTImageEncoder:
    return (TensorRTImageEncoder if setup.model.spec.medium == "image" else TensorRTEncoder)(setup, file)


def load(setup: Setup) -> TensorRTEncoder | TensorRTImageEncoder:
    if USER_FILE not in setup.files:
        return _open(setup, _get_or_build(setup, setup.files["onnx"]))
    folder = setup.files[USER_FILE]
    is_onnx = (folder / MODEL_FILE).exists()
    encoder = _open(setup, _get_or_build(setup, folder) if is_onnx else folder / ENGINE_FILE)
    encoder.check()
    return encoder


def check_engine(setup: Setup, file: Path) -> None:
    encoder = _open(setup, file)
    encoder.check()
    encoder.close()


def build_for(gpu: int, onnx_file: Path, profiles: Sequence[Profile]) -> bytes:
    timings = node_folder() / f"{key_of('timings', library.load().version)}-{gpu}.cache"
    return builder.build(onnx_file, profiles, timing_cache=timings, gpu=gpu)


def _get_or_build(setup: Setup, onnx_folder: Path) -> Path:
    """The engine for this export, TensorRT and model of GPU. A new one is kept only if it passes the check."""
    assert setup.built_for is not None
    gpu, window = setup.placement.gpu or 0, setup.built_for.window
    # The folder above an entry is named by its key, which covers the model and the precision.
    export_key = onnx_folder.parent.name
    key = key_of("tensorrt", export_key, length_bands(window), library.load().version, Gpu(gpu).name())

    def write(folder: Path) -> None:
        log.info("Building a TensorRT engine, which can take minutes. This node keeps it.")
        source = onnx_folder / MODEL_FILE
        (folder / ENGINE_FILE).write_bytes(build_for(gpu, source, default_profiles(source, window, setup.model.spec)))
        check_engine(setup, folder / ENGINE_FILE)

    return Store.of_node().get(key, write) / ENGINE_FILE
