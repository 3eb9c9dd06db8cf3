"""Opens an ONNX file on ONNX Runtime, on the device that was asked for and no other."""

from pathlib import Path
from typing import Any

from sparkinfer.backends.base import Placement
from sparkinfer.errors import DeviceError, EngineError

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_FATAL_ONLY = 4


def open_session(file: Path, placement: Placement) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise DeviceError("ONNX Runtime is not installed. Install sparkinfer's `onnx` extra on every node.") from error
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = placement.threads, _FATAL_ONLY
    provider, settings = _CPU, {}
    if placement.gpu is not None:
        provider, settings = _CUDA, {"device_id": placement.gpu, "use_tf32": 0}
        if _CUDA not in onnxruntime.get_available_providers():
            raise DeviceError(
                "The `onnxruntime` package runs only on a CPU, and it overwrites `onnxruntime-gpu` if both are "
                "installed. Uninstall both, and install 'onnxruntime-gpu[cuda,cudnn]'; or pass device='cpu'."
            )
        # pip puts CUDA and cuDNN where the dynamic loader does not look.
        onnxruntime.preload_dlls()
    try:
        session = onnxruntime.InferenceSession(str(file), options, [provider], [settings])
    except Exception as error:
        raise EngineError(f"ONNX Runtime cannot open the model. Check that the file is whole. {error}") from error
    if provider not in session.get_providers():  # It takes the CPU without raising.
        raise DeviceError(
            "ONNX Runtime has its GPU build, but cannot start CUDA: the CUDA or cuDNN libraries are missing, or the "
            "driver is too old for them. Install 'onnxruntime-gpu[cuda,cudnn]', which brings the versions that it "
            "needs, and check the driver with nvidia-smi; or pass device='cpu'."
        )
    session.disable_fallback()  # Or a failure on the GPU would move the session to the CPU for good.
    return session
