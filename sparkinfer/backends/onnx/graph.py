"""An ONNX file, open on ONNX Runtime."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from sparkinfer.backends.base import Placement
from sparkinfer.backends.onnx.session import open_session
from sparkinfer.tensors import Arrays, TensorSpec

_DTYPES = {"tensor(int64)": "int64", "tensor(int32)": "int32", "tensor(bool)": "bool", "tensor(float16)": "float16"}


class OnnxGraph:
    def __init__(self, file: Path, placement: Placement) -> None:
        self._session = open_session(file, placement)
        self.inputs = [
            TensorSpec(
                tensor.name,
                np.dtype(_DTYPES.get(tensor.type, "float32")),
                tuple(size if isinstance(size, int) and size > 0 else -1 for size in tensor.shape),
            )
            for tensor in self._session.get_inputs()
        ]
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]

    def start(self, feeds: Arrays) -> Callable[[], Arrays]:
        """Takes any number of rows, whatever the graph's own."""
        count, fixed_rows = len(next(iter(feeds.values()))), self.inputs[0].shape[0]
        step = count if fixed_rows == -1 else fixed_rows
        parts = []
        for start in range(0, count, step):
            rows = np.minimum(np.arange(start, start + step), count - 1)  # The last row fills a fixed batch.
            inputs = {tensor.name: feeds[tensor.name][rows].astype(tensor.dtype, copy=False) for tensor in self.inputs}
            parts.append(self._session.run(None, inputs))
        outputs = {name: np.concatenate([part[i] for part in parts])[:count] for i, name in enumerate(self._outputs)}
        return lambda: outputs

    def close(self) -> None:
        del self._session
