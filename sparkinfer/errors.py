"""The exceptions that sparkinfer raises. Each message names the cause and the fix."""


class SparkInferError(Exception):
    """The base of every error below."""


class OptionError(SparkInferError, ValueError, TypeError):
    """An argument is unknown, or has a value that cannot be honoured."""


class ModelError(SparkInferError, ValueError):
    """The model cannot be found or loaded, or cannot do the task."""


class DeviceError(SparkInferError, RuntimeError):
    """The hardware, or the library that drives it, is missing or has failed."""


class EngineError(SparkInferError, RuntimeError):
    """A TensorRT engine or an ONNX file cannot be built, opened or run."""


class EngineInputError(EngineError):
    """An engine cannot take the shapes or the values that it was given."""


class RowError(SparkInferError, ValueError):
    """One row cannot be processed. The message never holds the row's text."""

    position: int | None = None
    """The row's place in the batch that the runner was given."""
