"""The enumerations and the logger."""

import weakref
from enum import Enum

import numpy as np
from simulated_gpu import machine, strict


class _Enum(Enum):
    """Like pybind11's, these convert to integers but are not integers."""

    def __int__(self):
        return self.value


DataType = _Enum(
    "DataType", {"FLOAT": 0, "HALF": 1, "INT8": 2, "INT32": 3, "BOOL": 4, "UINT8": 5, "BF16": 7, "INT64": 8}
)
BuilderFlag = _Enum("BuilderFlag", ["TF32", "REQUIRE_USER_ALLOCATION"])
ComputeCapability = _Enum("ComputeCapability", ["CURRENT"])
DynamicShapesKernelSpecializationStrategy = _Enum("DynamicShapesKernelSpecializationStrategy", ["EAGER"])
ExecutionContextAllocationStrategy = _Enum("ExecutionContextAllocationStrategy", ["USER_MANAGED"])
NetworkDefinitionCreationFlag = _Enum("NetworkDefinitionCreationFlag", ["STRONGLY_TYPED"])
TensorFormat = _Enum("TensorFormat", ["LINEAR", "CHW4"])
TensorIOMode = _Enum("TensorIOMode", ["INPUT", "OUTPUT"])
TensorLocation = _Enum("TensorLocation", ["DEVICE", "HOST"])

NUMPY_TYPES = {
    DataType.FLOAT: np.float32,
    DataType.HALF: np.float16,
    DataType.INT8: np.int8,
    DataType.INT32: np.int32,
    DataType.BOOL: np.bool_,
    DataType.UINT8: np.uint8,
    DataType.INT64: np.int64,
}


def nptype(trt_type):
    if trt_type not in NUMPY_TYPES:
        raise TypeError("Could not resolve TensorRT datatype to an equivalent numpy datatype.")
    return NUMPY_TYPES[trt_type]


class Dims:
    """A sequence that is not a tuple, as in the real bindings."""

    def __init__(self, sizes):
        self._sizes = tuple(sizes)

    def __len__(self):
        return len(self._sizes)

    def __getitem__(self, axis):
        return self._sizes[axis]


class ILogger:
    Severity = _Enum("Severity", {"INTERNAL_ERROR": 0, "ERROR": 1, "WARNING": 2})

    @strict
    def __init__(self):
        self._initialised = True


_loggers = []


def register(logger):
    """Keep the first logger for good, and without owning it, as TensorRT does."""
    machine.require(hasattr(logger, "_initialised"), "ILogger.__init__ was not called")
    if not _loggers:
        _loggers.append(weakref.ref(logger))


def fail(message, result=None):
    logger = _loggers[0]()
    machine.require(logger is not None, "The process's logger was destroyed")
    logger.log(ILogger.Severity.ERROR, message)
    return result


def only_rtx():
    machine.require(machine.rtx, "Only TensorRT-RTX has this")


@strict
def init_libnvinfer_plugins(logger: ILogger, namespace: str):
    register(logger)
    return True
