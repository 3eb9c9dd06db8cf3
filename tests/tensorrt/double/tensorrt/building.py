"""The builder. An engine is a line of JSON, followed by the ONNX model."""

import json
import weakref

import onnx
from google.protobuf.message import DecodeError
from simulated_gpu import machine, strict
from tensorrt.common import (
    BuilderFlag,
    ComputeCapability,
    Dims,
    ILogger,
    NetworkDefinitionCreationFlag,
    fail,
    only_rtx,
    register,
)


def declared_shape(value):
    return [dim.dim_value if dim.HasField("dim_value") else -1 for dim in value.type.tensor_type.shape.dim]


def graph_inputs(model):
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


class ITensor:
    name = property(lambda self: self._value.name)
    shape = property(lambda self: Dims(declared_shape(self._value)))

    def __init__(self, value):
        self._value = value


class INetworkDefinition:
    num_inputs = property(lambda self: len(graph_inputs(self._model)))
    num_outputs = property(lambda self: len(self._model.graph.output))
    _model = _parser = None

    @strict
    def get_input(self, index: int):
        return ITensor(graph_inputs(self._model)[index])


class OnnxParser:
    num_errors = property(lambda self: len(self._errors))

    @strict
    def __init__(self, network: INetworkDefinition, logger: ILogger):
        machine.require(network._parser is None, "Two parsers on one network crash")
        network._parser = weakref.ref(self)
        self._network, self._errors = network, []

    @strict
    def parse_from_file(self, model: str):
        try:
            onnx.checker.check_model(model)
            self._network._model = onnx.load(model)
        except (OSError, DecodeError, onnx.checker.ValidationError) as error:
            self._errors.append(str(error))
        return not self._errors

    @strict
    def get_error(self, index: int):
        return self._errors[index]


class IOptimizationProfile:
    def __init__(self):
        self._ranges = {}

    @strict
    def set_shape(self, input: str, min: tuple, opt: tuple, max: tuple):
        self._ranges[input] = (min, opt, max)


class ITimingCache:
    """Counts the builds that it has seen."""

    def __init__(self, gpu_name, builds):
        self._gpu_name, self._builds = gpu_name, builds

    @strict
    def serialize(self):
        return memoryview(json.dumps({"gpu_name": self._gpu_name, "builds": self._builds}).encode())


class IBuilderConfig:
    __slots__ = ("_flags", "_profiles", "_timings", "num_compute_capabilities")

    def __init__(self):
        self._flags, self._profiles, self._timings = {BuilderFlag.TF32}, [], None

    @strict
    def set_flag(self, flag: BuilderFlag):
        if flag == BuilderFlag.REQUIRE_USER_ALLOCATION:
            only_rtx()
        self._flags.add(flag)

    @strict
    def clear_flag(self, flag: BuilderFlag):
        self._flags.discard(flag)

    @strict
    def set_compute_capability(self, compute_capability: ComputeCapability, index: int):
        only_rtx()
        machine.require(self.num_compute_capabilities == 1 and index == 0, "CURRENT must be the only target")
        return True

    @strict
    def add_optimization_profile(self, profile: IOptimizationProfile):
        for bounds in profile._ranges.values():
            if not all(0 <= low <= best <= high for low, best, high in zip(*bounds, strict=True)):
                return -1
        self._profiles.append(profile._ranges)
        return len(self._profiles) - 1

    @strict
    def create_timing_cache(self, serialized_timing_cache: bytes):
        if not serialized_timing_cache:
            return ITimingCache(machine.gpu_name, 0)
        try:
            return ITimingCache(**json.loads(serialized_timing_cache))
        except ValueError:
            return fail("Failed to deserialize the timing cache")

    @strict
    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool):
        if cache._gpu_name != machine.gpu_name and not ignore_mismatch:
            return fail("Timing cache header mismatch", False)
        self._timings = weakref.ref(cache)
        return True


class Builder:
    @strict
    def __init__(self, logger: ILogger):
        register(logger)
        if not machine.has_driver and not machine.rtx:
            raise TypeError("pybind11::init(): factory function returned nullptr")

    @strict
    def create_network(self, flags: int):
        machine.require(flags == 1 << int(NetworkDefinitionCreationFlag.STRONGLY_TYPED), "Weakly typed")
        return INetworkDefinition()

    @strict
    def create_builder_config(self):
        return IBuilderConfig()

    @strict
    def create_optimization_profile(self):
        return IOptimizationProfile()

    @strict
    def build_serialized_network(self, network: INetworkDefinition, config: IBuilderConfig):
        machine.require(network._parser() is not None, "The parser, which owns the weights, was destroyed")
        machine.require(BuilderFlag.TF32 not in config._flags, "With TF32, float32 results would be rounded")
        for value in graph_inputs(network._model):
            if -1 in declared_shape(value) and not all(value.name in p for p in config._profiles or [{}]):
                return fail(f"Dynamic input tensor {value.name} is missing dimensions in a profile")
        if config._timings:
            machine.require(config._timings() is not None, "The timing cache was destroyed")
            config._timings()._builds += 1
        model = network._model.SerializeToString()
        header = {
            "version": machine.tensorrt_version,
            "gpu": machine.gpu_name,
            "profiles": config._profiles,
            "size": len(model),
        }
        return memoryview(json.dumps(header).encode() + b"\n" + model)
