"""The runtime, engines and execution contexts."""

import json
import math
import weakref

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors
from simulated_gpu import DeviceMemory, machine, strict
from tensorrt.building import declared_shape, graph_inputs
from tensorrt.common import (
    NUMPY_TYPES,
    DataType,
    Dims,
    ExecutionContextAllocationStrategy,
    ILogger,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    fail,
    only_rtx,
    register,
)

onnxruntime.disable_telemetry_events()

_SCRATCH_BYTES = 4096
_ONNX_TYPES = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(v)): k for k, v in NUMPY_TYPES.items()}
_ONNX_TYPES[onnx.TensorProto.BFLOAT16] = DataType.BF16


class _Object:
    """Counts as a leak until it is destroyed, and must be destroyed before its parent."""

    _number = None

    def _adopt(self, parent=None):
        self._gpu = machine.current_gpu
        self._parent = parent._number if parent else None
        self._number = machine.add(type(self).__name__)

    def __del__(self):
        if self._number:
            del machine.live[self._number]
            if self._parent:
                machine.require(self._parent in machine.live, f"{type(self).__name__} outlived its parent")


class Runtime(_Object):
    @strict
    def __init__(self, logger: ILogger):
        machine.require(machine.has_driver, "A Runtime that is made without a driver crashes")
        register(logger)
        self._adopt()

    @strict
    def deserialize_cuda_engine(self, serialized_engine: bytes):
        line, _, model = serialized_engine.partition(b"\n")
        try:
            header = json.loads(line)
        except ValueError:
            return fail("Serialization assertion failed. Magic tag does not match")
        if header["size"] != len(model):
            return fail("Serialization assertion plan.header.size == blobSize failed")
        if header["version"] != machine.tensorrt_version:
            return fail(f"The engine plan file is not compatible: it is from version {header['version']}")
        if header["gpu"] != machine.gpu_name:
            return fail("The engine plan file is generated on an incompatible device")
        if len(model) > machine.free_bytes():
            return fail("Error Code 2: OutOfMemory (Requested size was too large)")
        return ICudaEngine(self, model, header["profiles"])


class IRuntimeCache: ...


class IRuntimeConfig:
    __slots__ = ("_cache", "_strategy", "dynamic_shapes_kernel_specialization_strategy")

    @strict
    def set_execution_context_allocation_strategy(self, strategy: ExecutionContextAllocationStrategy):
        self._strategy = strategy

    @strict
    def create_runtime_cache(self):
        return IRuntimeCache()

    @strict
    def set_runtime_cache(self, cache: IRuntimeCache):
        self._cache = weakref.ref(cache)
        return True


class ICudaEngine(_Object):
    num_io_tensors = property(lambda self: len(self._values))
    num_optimization_profiles = property(lambda self: max(1, len(self._profiles)))
    device_memory_size_v2 = property(lambda self: _SCRATCH_BYTES)

    def __init__(self, runtime, content, profiles):
        self._adopt(runtime)
        model = onnx.load_from_string(content)
        inputs = graph_inputs(model)
        self._inputs = [value.name for value in inputs]
        self._outputs = [value.name for value in model.graph.output]
        self._values = {value.name: value for value in (*inputs, *model.graph.output)}
        self._profiles = profiles
        self._data_dependent = {node.output[0] for node in model.graph.node if node.op_type == "NonZero"}
        self._shape_inputs = {node.input[1] for node in model.graph.node if node.op_type == "Reshape"}
        self._known_shapes = {}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def _dtype(self, name):
        return np.dtype(NUMPY_TYPES[self.get_tensor_dtype(name)])

    def _output_shapes(self, shapes):
        """Found by a run on ones, or None if the shapes cannot go together."""
        key = tuple(shapes[name] for name in self._inputs)
        if key not in self._known_shapes:
            named = {}
            for name, shape in shapes.items():
                for dim, size in zip(self._values[name].type.tensor_type.shape.dim, shape, strict=True):
                    if dim.dim_param and named.setdefault(dim.dim_param, size) != size:
                        return fail(f"Dimensions with name {dim.dim_param} must be equal")
            feeds = {name: np.ones(shape, self._dtype(name)) for name, shape in shapes.items()}
            try:
                arrays = self._session.run(self._outputs, feeds)
            except (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException) as error:
                return fail(str(error))
            self._known_shapes[key] = {
                name: (*array.shape[:-1], -1) if name in self._data_dependent else array.shape
                for name, array in zip(self._outputs, arrays, strict=True)
            }
        return self._known_shapes[key]

    @strict
    def get_tensor_name(self, index: int):
        return list(self._values)[index]

    @strict
    def get_tensor_mode(self, name: str):
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    @strict
    def get_tensor_location(self, name: str):
        return TensorLocation.HOST if name in self._shape_inputs else TensorLocation.DEVICE

    @strict
    def get_tensor_format(self, name: str):
        return TensorFormat.LINEAR

    @strict
    def get_tensor_dtype(self, name: str):
        return _ONNX_TYPES[self._values[name].type.tensor_type.elem_type]

    @strict
    def get_tensor_shape(self, name: str):
        return Dims(declared_shape(self._values[name]))

    @strict
    def get_tensor_profile_shape(self, name: str, profile_index: int):
        return [Dims(bound) for bound in self._profiles[profile_index][name]]

    @strict
    def create_runtime_config(self):
        only_rtx()
        return IRuntimeConfig()

    @strict
    def create_execution_context(self, strategy: ExecutionContextAllocationStrategy | IRuntimeConfig):
        if isinstance(strategy, IRuntimeConfig):
            machine.require(strategy._strategy and strategy._cache(), "The runtime cache was destroyed")
        machine.require(self._gpu == machine.current_gpu, "The engine is not on the current GPU")
        return IExecutionContext(self)


class IExecutionContext(_Object):
    def __init__(self, engine):
        self._adopt(engine)
        self._engine = weakref.proxy(engine)
        self._profile = 0
        declared = {name: tuple(engine.get_tensor_shape(name)) for name in engine._inputs}
        self._shapes = {name: shape for name, shape in declared.items() if -1 not in shape}
        self._addresses = {}
        self._scratch = None
        self._last_run = None

    def _state(self):
        return self._profile, dict(self._shapes), dict(self._addresses), self._scratch

    @strict
    def set_optimization_profile_async(self, profile_index: int, stream_handle: int):
        machine.stream(stream_handle)
        if not 0 <= profile_index < self._engine.num_optimization_profiles:
            return fail("The profile index is out of range", False)
        self._profile = profile_index
        return True

    @strict
    def set_device_memory(self, memory: int, size: int):
        machine.require(memory % 256 == 0 and size >= _SCRATCH_BYTES, "Unaligned or small activation memory")
        self._scratch = (memory, size)

    @strict
    def set_input_shape(self, name: str, shape: tuple):
        low = high = tuple(self._engine.get_tensor_shape(name))
        if -1 in low:
            low, _, high = self._engine._profiles[self._profile][name]
        if len(shape) != len(low) or not all(a <= b <= c for a, b, c in zip(low, shape, high, strict=True)):
            return fail(f"Set dimension {shape} for {name} does not satisfy the profile", False)
        self._shapes[name] = shape
        return True

    @strict
    def infer_shapes(self):
        missing = [name for name in self._engine._inputs if name not in self._shapes]
        if not missing and self._engine._output_shapes(self._shapes) is None:
            raise RuntimeError("Failed to infer shapes")
        return missing

    @strict
    def get_tensor_shape(self, name: str):
        return Dims({**self._shapes, **self._engine._output_shapes(self._shapes)}[name])

    @strict
    def set_tensor_address(self, name: str, memory: int):
        if name not in self._engine._values or memory % 256:
            return fail(f"The address of {name} must be aligned to 256 bytes", False)
        self._addresses[name] = memory
        return True

    @strict
    def is_stream_capturable(self, stream: int):
        only_rtx()
        return not machine.capture_fails

    @strict
    def execute_async_v3(self, stream_handle: int):
        stream = machine.stream(stream_handle)
        machine.require(stream.gpu == self._gpu, "The stream and the context are on different GPUs")
        if machine.enqueue_error:
            return fail(machine.enqueue_error, False)
        if self.infer_shapes() or self._addresses.keys() != self._engine._values.keys() or not self._scratch:
            return fail("Not all shapes and addresses are specified", False)
        state, captured = self._state(), stream.capture is not None
        if captured and (machine.capture_fails or state != self._last_run):
            stream.capture_is_broken = True
            return fail("Operation not permitted when stream is capturing", False)
        self._last_run = state
        reference = weakref.ref(self)

        def run():
            context = reference()
            machine.require(context is not None, "The context was destroyed before its work ran")
            machine.require(not captured or context._state() == state, "A graph's context has changed")
            context._compute(*state[1:])

        stream.put(run)
        return True

    def _compute(self, shapes, addresses, scratch):
        engine = self._engine
        views = {}
        for name, shape in {**shapes, **engine._output_shapes(shapes)}.items():
            size = math.prod(shape) * engine._dtype(name).itemsize
            memory = machine.memory(DeviceMemory, addresses[name], size)
            views[name] = memory.view(engine._dtype(name)).reshape(shape)
        others = [machine.memory(DeviceMemory, *scratch)]
        for view in views.values():
            machine.require(not any(np.shares_memory(view, other) for other in others), "Tensors overlap")
            others.append(view)
        arrays = engine._session.run(engine._outputs, {name: views[name] for name in shapes})
        for name, array in zip(engine._outputs, arrays, strict=True):
            views[name][...] = array
