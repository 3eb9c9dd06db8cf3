"""CTranslate2 and ONNX Runtime reach a GPU without torch. Here they accept one, and compute on the CPU."""

import ctypes
from types import SimpleNamespace
from unittest.mock import create_autospec

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def set_cublas(monkeypatch, present):
    """Decides whether cuBLAS 12 loads, whatever this machine has."""
    load = ctypes.CDLL

    def library(name, *arguments, **keywords):
        if not str(name).endswith("libcublas.so.12"):
            return load(name, *arguments, **keywords)
        if not present:
            raise OSError(f"{name}: cannot open shared object file")
        return SimpleNamespace()

    monkeypatch.setattr(ctypes, "CDLL", library)


def give_ctranslate2_a_gpu(monkeypatch):
    import ctranslate2

    translator = ctranslate2.Translator

    def on_gpu(path, device="cpu", device_index=0, **options):
        model = translator(path, **options)
        if device == "cpu":  # The driver checks its conversion.
            return model
        return SimpleNamespace(device=device, device_index=[device_index], translate_batch=model.translate_batch)

    set_cublas(monkeypatch, present=True)
    monkeypatch.setattr(ctranslate2, "get_supported_compute_types", lambda device, index: {"float32"})
    monkeypatch.setattr(ctranslate2, "Translator", on_gpu)


def give_onnxruntime_a_gpu(monkeypatch, starts=True):
    """If the provider does not start, as without cuDNN, a session silently takes the CPU.

    Nor does it start until pip's CUDA libraries have been preloaded.
    """
    import onnxruntime

    preload = create_autospec(onnxruntime.preload_dlls)

    class Session(onnxruntime.InferenceSession):
        def __init__(self, file, options=None, providers=(_CPU,), provider_options=({},)):
            super().__init__(file, options, [_CPU])
            asked = dict(zip(providers, provider_options, strict=True))
            self._asked = asked if starts and preload.called else {_CPU: {}}

        def get_providers(self):
            return list(self._asked)

        def get_provider_options(self):
            return {name: {key: str(value) for key, value in asked.items()} for name, asked in self._asked.items()}

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [_CUDA, _CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload)
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
