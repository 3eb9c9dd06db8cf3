"""Runs an ONNX graph on ONNX Runtime."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparkinfer.backends.base import BatchLimits, Request, Setup
from sparkinfer.backends.compiled import USER_FILE, CompiledEncoder
from sparkinfer.errors import DeviceError, EngineError
from sparkinfer.tensors import Arrays

MODEL_FILE = "model.onnx"
_DTYPES = {"tensor(int64)": np.int64, "tensor(int32)": np.int32, "tensor(bool)": np.bool_}


class OnnxEncoder(CompiledEncoder):
    backend = "onnx"

    def __init__(self, setup: Setup) -> None:
        is_users = USER_FILE in setup.files
        self._session = _open(setup, str(setup.files[USER_FILE if is_users else "onnx"] / MODEL_FILE))
        inputs = self._session.get_inputs()
        if any(len(tensor.shape) != 2 for tensor in inputs):
            raise EngineError("The ONNX file's inputs are not batches of token ids. Pass a text model's export.")
        self._dtypes = {tensor.name: _DTYPES.get(tensor.type, np.float32) for tensor in inputs}
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]
        rows, length = (size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape)
        spec = setup.model.spec
        super().__init__(setup, list(self._dtypes), [(length or 1, length or spec.max_positions or 1 << 20)])
        self._fixed_rows = rows
        self.precision = "as exported" if is_users else setup.precision
        if is_users:
            self.check()

    def limits(self, request: Request) -> BatchLimits:
        placement = self._setup.placement
        tokens = 1024 * placement.threads if placement.gpu is None else 16384
        return BatchLimits(tokens, None if self._spec.ignores_padding else 1)

    def submit(self, feeds: Arrays) -> Callable[[], Arrays]:
        count = len(next(iter(feeds.values())))
        step = self._fixed_rows or count
        parts = []
        for start in range(0, count, step):
            rows = np.minimum(np.arange(start, start + step), count - 1)
            parts.append(self._session.run(None, {n: v[rows].astype(self._dtypes[n]) for n, v in feeds.items()}))
        outputs = {name: np.concatenate([part[i] for part in parts])[:count] for i, name in enumerate(self._outputs)}
        return lambda: outputs

    def close(self) -> None:
        del self._session


def _open(setup: Setup, file: str) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise DeviceError("ONNX Runtime is not installed. Install sparkinfer's `onnx` extra on every node.") from error
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = setup.placement.threads, 4
    gpu = setup.placement.gpu
    provider = "CPUExecutionProvider" if gpu is None else "CUDAExecutionProvider"
    no_gpu = DeviceError("ONNX Runtime cannot use this task's GPU. Install onnxruntime-gpu, or pass device='cpu'.")
    if provider not in onnxruntime.get_available_providers():
        raise no_gpu
    try:
        session = onnxruntime.InferenceSession(
            file, options, [provider], [{} if gpu is None else {"device_id": gpu, "use_tf32": 0}]
        )
    except Exception as error:
        raise EngineError(f"ONNX Runtime cannot open the model. Check that the file is whole. {error}") from error
    if provider not in session.get_providers():
        raise no_gpu
    return session
