"""Finds TensorRT, and turns its bare `None` and `False` into errors that give the reason."""

import functools
import importlib
import logging
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from sparkinfer.errors import DeviceError, EngineError

_log = logging.getLogger(__name__)

# The oldest major version of each module that has strongly typed networks and the tensor-name API.
_MODULES = {"tensorrt": 10, "tensorrt_rtx": 1}
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory", re.IGNORECASE)


class Library:
    """A TensorRT module (`api`) and its logger."""

    def __init__(self, api: Any) -> None:
        self.api = api
        self.is_rtx: bool = api.__name__ == "tensorrt_rtx"
        self.version = f"{api.__name__}-{api.__version__}"
        self._errors: deque[str] = deque(maxlen=8)
        self.logger = _collecting_logger(api, self._errors)
        if not self.is_rtx:
            # trtexec does this too, so the engines that it builds may use the standard plugins.
            api.init_libnvinfer_plugins(self.logger, "")

    def call(self, failure: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call into TensorRT. If that fails, raise `failure` with the reason that TensorRT logged."""
        self._errors.clear()
        try:
            result = function(*arguments)
            if result is not None and result is not False:
                return result
        except (RuntimeError, TypeError, ValueError) as error:
            # A constructor that fails in C++ surfaces as a TypeError.
            self._errors.append(str(error))
        # Kept in the traceback, these would keep TensorRT's objects alive after their owner has closed.
        del function, arguments
        reason = " | ".join(dict.fromkeys(self._errors)) or "nothing"
        kind = MemoryError if _OUT_OF_MEMORY.search(reason) else EngineError
        raise kind(f"{failure} TensorRT said: {reason}")


def load() -> Library:
    """TensorRT 10 or later, else TensorRT-RTX. Needs no GPU."""
    reasons = []
    for name, oldest in _MODULES.items():
        try:
            api = importlib.import_module(name)
        except (ImportError, OSError) as error:
            reasons.append(f"{name}: {error}")
            continue
        # pip can settle on an empty placeholder release, which has no version.
        version = getattr(api, "__version__", "0")
        if int(version.split(".")[0]) >= oldest:
            return _library(api)
        reasons.append(f"{name}: version {version} is too old")
    raise DeviceError(
        f"TensorRT 10 or later is not installed ({'; '.join(reasons)}). "
        "Install the `tensorrt` package on every executor, or choose another backend."
    )


@functools.cache
def _library(api: Any) -> Library:
    # TensorRT keeps a raw pointer to the first logger that it is given and ignores later ones, so there
    # is one for the life of the process.
    return Library(api)


def _collecting_logger(api: Any, errors: deque[str]) -> Any:
    class Logger(api.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            api.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(api.ILogger.Severity.ERROR):
                errors.append(message.strip())
            if int(severity) <= int(api.ILogger.Severity.WARNING):
                _log.info("TensorRT: %s", message)

    return Logger()
