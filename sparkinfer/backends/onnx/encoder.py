"""Runs an ONNX graph on ONNX Runtime."""

from collections.abc import Callable

import numpy as np

from sparkinfer.backends.base import BatchLimits, Request, Setup
from sparkinfer.backends.compiled import USER_FILE, CompiledEncoder
from sparkinfer.backends.onnx.session import open_session
from sparkinfer.errors import EngineError
from sparkinfer.tensors import Arrays

MODEL_FILE = "model.onnx"
_UNLIMITED_LENGTH = 1 << 20
_DTYPES = {"tensor(int64)": np.int64, "tensor(int32)": np.int32, "tensor(bool)": np.bool_}


class OnnxEncoder(CompiledEncoder):
    backend = "onnx"

    def __init__(self, setup: Setup) -> None:
        is_users = USER_FILE in setup.files
        self._session = open_session(setup.files[USER_FILE if is_users else "onnx"] / MODEL_FILE, setup.placement)
        inputs = self._session.get_inputs()
        if any(len(tensor.shape) != 2 for tensor in inputs):
            raise EngineError("The ONNX file's inputs are not batches of token ids. Pass a text model's export.")
        self._dtypes = {tensor.name: _DTYPES.get(tensor.type, np.float32) for tensor in inputs}
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]
        rows, length = (size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape)
        longest = length or setup.model.spec.max_positions or _UNLIMITED_LENGTH
        super().__init__(setup, list(self._dtypes), [range(length or 1, longest + 1)])
        self._fixed_rows = rows
        self.precision = "as exported" if is_users else setup.precision
        if is_users:
            self.check()

    def limits(self, request: Request) -> BatchLimits:
        placement = self._setup.placement
        tokens = 1024 * placement.threads if placement.gpu is None else 16384
        return BatchLimits(tokens, None if self._spec.ignores_padding else 1)

    def submit(self, feeds: Arrays, profile: int | None) -> Callable[[], Arrays]:
        count = len(next(iter(feeds.values())))
        step = self._fixed_rows or count
        parts = []
        for start in range(0, count, step):
            rows = np.minimum(np.arange(start, start + step), count - 1)  # The last row fills a fixed batch.
            inputs: Arrays = {name: values[rows].astype(self._dtypes[name]) for name, values in feeds.items()}
            parts.append(self._session.run(None, inputs))
        outputs = {name: np.concatenate([part[i] for part in parts])[:count] for i, name in enumerate(self._outputs)}
        return lambda: outputs

    def close(self) -> None:
        del self._session
