"""TensorRT's own objects: an engine loaded on a GPU, and the execution contexts made from it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sparkinfer.backends.tensorrt.cuda import DeviceBuffer, Stream
from sparkinfer.backends.tensorrt.library import Library
from sparkinfer.backends.tensorrt.profiles import Profile, ShapeRange
from sparkinfer.errors import EngineError, EngineInputError
from sparkinfer.tensors import Shape, TensorSpec

_ALIGNMENT = 256


class Layout(NamedTuple):
    """Where one run's tensors lie in a buffer: inputs, then outputs, so that each side is a single copy."""

    inputs: list[tuple[TensorSpec, int]]
    outputs: list[tuple[TensorSpec, int]]
    input_bytes: int
    size: int


class NativeEngine:
    """The weights and kernels of one engine. The caller closes it, even if `load` fails."""

    def __init__(self, trt: Library, stream: Stream) -> None:
        self.trt = trt
        self.stream = stream
        # Only attributes refer to TensorRT's objects. A local would live on in a traceback, and they
        # would then be destroyed out of order.
        self._runtime: Any = None
        self._engine: Any = None
        self._rtx_kernels: Any = None
        self._rtx_configs: dict[bool, Any] = {}
        self._scratch: DeviceBuffer | None = None
        self.inputs: tuple[TensorSpec, ...] = ()
        self.outputs: tuple[TensorSpec, ...] = ()
        self.profiles: tuple[Profile, ...] = ()

    def load(self, path: Path) -> None:
        try:
            content = path.read_bytes()
        except OSError as error:
            raise EngineError(
                f"The engine file {path} cannot be read ({error.strerror}). "
                "Check the path, and that every executor can see it."
            ) from None
        if not content:
            raise EngineError(f"The engine file {path} is empty. Copy or build it again.")
        trt = self.trt
        self._runtime = trt.call("TensorRT cannot start. Check the GPU's driver.", trt.api.Runtime, trt.logger)
        self._engine = trt.call(
            f"{trt.version} cannot load {path} on this {self.stream.gpu.name()}. The file must be whole, "
            "and built by the same TensorRT version for the same GPU model. Copy or build it again.",
            self._runtime.deserialize_cuda_engine,
            content,
        )
        tensors = [self._tensor(self._engine.get_tensor_name(i)) for i in range(self._engine.num_io_tensors)]
        is_input = {t.name: self._engine.get_tensor_mode(t.name) == trt.api.TensorIOMode.INPUT for t in tensors}
        self.inputs = tuple(tensor for tensor in tensors if is_input[tensor.name])
        self.outputs = tuple(tensor for tensor in tensors if not is_input[tensor.name])
        self.profiles = tuple(
            {tensor.name: self._range(tensor, index) for tensor in self.inputs}
            for index in range(max(1, self._engine.num_optimization_profiles))
        )
        # Contexts run one after another on one stream, so all share the memory for activations.
        self._scratch = DeviceBuffer(self.stream.gpu, max(self._engine.device_memory_size_v2, _ALIGNMENT))

    def _tensor(self, name: str) -> TensorSpec:
        api = self.trt.api
        if (
            self._engine.get_tensor_location(name) != api.TensorLocation.DEVICE
            or self._engine.get_tensor_format(name) != api.TensorFormat.LINEAR
        ):
            raise EngineError(
                f"The engine's tensor {name!r} is a shape tensor or has a packed format. "
                "Build the engine with only plain (linear) data tensors as its inputs and outputs."
            )
        native = self._engine.get_tensor_dtype(name)
        try:
            dtype = np.dtype(api.nptype(native))
        except TypeError:
            raise EngineError(
                f"The engine's tensor {name!r} is {native.name}, which NumPy lacks. "
                "Cast it to float32 inside the ONNX model, and build the engine again."
            ) from None
        return TensorSpec(name, dtype, tuple(self._engine.get_tensor_shape(name)))

    def _range(self, tensor: TensorSpec, profile: int) -> ShapeRange:
        if -1 not in tensor.shape:
            return ShapeRange(tensor.shape, tensor.shape, tensor.shape)
        return ShapeRange(*map(tuple, self._engine.get_tensor_profile_shape(tensor.name, profile)))

    def create_context(self, one_shape: bool) -> Any:
        failure = "TensorRT cannot prepare the engine to run on this GPU. Rebuild it here."
        strategy = self.trt.api.ExecutionContextAllocationStrategy.USER_MANAGED
        if self.trt.is_rtx and one_shape not in self._rtx_configs:
            self._configure_rtx(strategy, one_shape)
        return self.trt.call(failure, self._engine.create_execution_context, self._rtx_configs.get(one_shape, strategy))

    def _configure_rtx(self, strategy: Any, one_shape: bool) -> None:
        config = self._rtx_configs[one_shape] = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(strategy)
        # TensorRT-RTX compiles kernels for each new context, for seconds, unless they share a cache.
        if self._rtx_kernels is None:
            self._rtx_kernels = config.create_runtime_cache()
        config.set_runtime_cache(self._rtx_kernels)
        if one_shape:
            # It otherwise starts on slow generic kernels, and a CUDA graph would keep those for good.
            eager = self.trt.api.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager

    def scratch(self) -> DeviceBuffer:
        assert self._scratch is not None
        return self._scratch

    def close(self) -> None:
        """Call once the stream is idle and every context is closed."""
        self._rtx_configs.clear()
        self._rtx_kernels = None
        self._engine = None
        self._runtime = None
        if self._scratch:
            self._scratch.close()


class ExecutionContext:
    """The state of runs on one profile: the current shapes and addresses."""

    def __init__(self, engine: NativeEngine, profile: int, *, one_shape: bool = False) -> None:
        self._engine = engine
        self._call = engine.trt.call
        self._stream = int(engine.stream.handle)
        self._native = engine.create_context(one_shape)
        if profile:
            failure = f"TensorRT cannot select the engine's profile {profile}. Rebuild the engine."
            try:
                self._call(failure, self._native.set_optimization_profile_async, profile, self._stream)
            except BaseException:
                self.close()
                raise
        self._native.set_device_memory(engine.scratch().address, engine.scratch().size)

    def reshape(self, shapes: Mapping[str, Shape]) -> Layout:
        failure = f"The engine refuses the shapes {shapes}. Check that they agree with one another."
        try:
            for name, shape in shapes.items():
                self._call(failure, self._native.set_input_shape, name, shape)
            self._call(failure, self._native.infer_shapes)
        except EngineError as error:
            raise EngineInputError(*error.args) from None
        inputs = [tensor._replace(shape=shapes[tensor.name]) for tensor in self._engine.inputs]
        outputs = [t._replace(shape=tuple(self._native.get_tensor_shape(t.name))) for t in self._engine.outputs]
        if unknown := [tensor.name for tensor in outputs if -1 in tensor.shape]:
            raise EngineError(
                f"The shapes of the engine's outputs {unknown} depend on the data, which is not supported. "
                "Pad them to a fixed size inside the ONNX model, and build the engine again."
            )
        placed, end = [], 0
        for tensor in (*inputs, *outputs):
            placed.append((tensor, end))
            blocks = math.ceil(math.prod(tensor.shape) * tensor.dtype.itemsize / _ALIGNMENT)
            end += max(blocks, 1) * _ALIGNMENT  # Even an empty tensor needs an address of its own.
        placed_inputs, placed_outputs = placed[: len(inputs)], placed[len(inputs) :]
        _, first_output_offset = placed_outputs[0]
        return Layout(placed_inputs, placed_outputs, input_bytes=first_output_offset, size=end)

    def bind(self, layout: Layout, buffer: DeviceBuffer) -> None:
        for tensor, offset in (*layout.inputs, *layout.outputs):
            failure = f"TensorRT refuses the memory for {tensor.name!r}. Rebuild the engine."
            self._call(failure, self._native.set_tensor_address, tensor.name, buffer.address + offset)

    def enqueue(self) -> None:
        failure = "The engine failed to run. Check that it runs under trtexec on this GPU."
        self._call(failure, self._native.execute_async_v3, self._stream)

    def can_be_captured(self) -> bool:
        """Standard TensorRT cannot tell in advance: there, the capture itself fails."""
        return not self._engine.trt.is_rtx or bool(self._native.is_stream_capturable(self._stream))

    def close(self) -> None:
        self._native = None
