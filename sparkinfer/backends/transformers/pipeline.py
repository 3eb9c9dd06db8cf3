"""Runs a whole transformers pipeline."""

import io
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from sparkinfer.audio import read_audio
from sparkinfer.backends.base import OVERFLOWED, BatchLimits, Request, Setup
from sparkinfer.backends.packed.layers.arithmetic import Arithmetic
from sparkinfer.backends.packed.layers.torch_model import TorchModel
from sparkinfer.backends.transformers.half_precision import probe_outputs, watching_for_overflows
from sparkinfer.backends.transformers.products import folder_to_load, use_fast_products
from sparkinfer.errors import RowError
from sparkinfer.images import for_transformers, read_image
from sparkinfer.models.loading import load_pipeline, quiet
from sparkinfer.models.speech_spec import RECOGNITION
from sparkinfer.sequences import Array, Items
from sparkinfer.speech import may_have_speech

_CTC_CHUNK_SECONDS = 30
_BATCHED = ("fill-mask", "image-classification", "image-feature-extraction")
"""Other pipelines pad in ways that can change a row's answer."""


class TransformersPipeline(TorchModel[Items]):
    backend = "transformers"
    probes_half = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model, task = setup.model, setup.model.spec.pipeline
        assert task is not None
        self._medium, self._transcribes = model.spec.medium, task == RECOGNITION

        def build(arithmetic: Arithmetic) -> Any:
            folder = folder_to_load(model, arithmetic)
            pipeline = load_pipeline(task, folder, model.trust_remote_code, arithmetic.dtype, arithmetic.device)
            use_fast_products(pipeline.model, model, arithmetic)
            return pipeline

        with quiet():
            self._pipeline = self.build_network(setup, None, build, partial(probe_outputs, spec=model.spec))
        batched = task in _BATCHED and model.spec.ignores_padding
        self._limits = BatchLimits(4096 if self.on_gpu else 512, None if batched else 1)

    def limits(self, request: Request) -> BatchLimits:
        return self._limits

    def start(self, batch: Items, request: Request) -> Callable[[], Array]:
        readers: dict[str, Callable[[Any], Any]] = {"text": str, "image": _read_image, "audio": self._read_audio}
        inputs, parameters = list(map(readers[self._medium], batch.values)), request.settings
        outputs = (self._recognize if self._transcribes else self.run_pipeline)(inputs, parameters)
        return lambda: np.fromiter(map(_plain, outputs), object)

    def run_pipeline(self, inputs: list[Any], parameters: Mapping[str, Any]) -> list[Any]:
        if self.dtype == torch.float32 or self._pipeline.model.can_generate():
            return self._run(inputs, parameters)
        return self._run_at_half_precision(inputs, parameters)

    def _recognize(self, inputs: list[Array], parameters: Mapping[str, Any]) -> list[Any]:
        [samples], extractor = inputs, self._pipeline.feature_extractor
        window = getattr(extractor, "n_samples", _CTC_CHUNK_SECONDS * extractor.sampling_rate)
        parts = (samples[start : start + window] for start in range(0, len(samples), window))
        if not any(may_have_speech(part, extractor.sampling_rate) for part in parts):
            return [{"text": "", "chunks": []}]
        if len(samples) > window and hasattr(extractor, "n_samples"):
            parameters = {"return_timestamps": True, **parameters}  # Whisper needs this beyond its window.
        elif len(samples) > window and not self._pipeline.model.can_generate():
            parameters = {"chunk_length_s": _CTC_CHUNK_SECONDS, **parameters}
        return self.run_pipeline(inputs, parameters)

    def _run_at_half_precision(self, inputs: list[Any], parameters: Mapping[str, Any]) -> list[Any]:
        with watching_for_overflows(self._pipeline.model, len(inputs)) as overflowed:
            try:
                outputs = self._run(inputs, parameters)
            except RowError:
                if not overflowed.any():
                    raise
                return [OVERFLOWED] * len(inputs)
        return [OVERFLOWED if spoilt else output for output, spoilt in zip(outputs, overflowed, strict=True)]

    def _run(self, inputs: list[Any], parameters: Mapping[str, Any]) -> list[Any]:
        try:
            with quiet():
                if len(inputs) == 1:
                    return [self._pipeline(inputs[0], **parameters)]
                return list(self._pipeline(inputs, batch_size=len(inputs), **parameters))
        except (MemoryError, RuntimeError):
            raise  # From torch, which sees no text.
        except Exception as error:
            message = str(error)
            quotes = self._medium == "text" and any(
                len(word) > 3 and word in message for word in " ".join(inputs).split()
            )
            raise RowError(f"The pipeline raised {type(error).__name__}. {'' if quotes else message}") from None

    def _read_audio(self, content: bytes) -> Array:
        return read_audio(content, self._pipeline.feature_extractor.sampling_rate)


def _read_image(content: bytes) -> Any:
    return for_transformers(read_image(content))


def _plain(value: Any) -> Any:
    """The value as Python's own types, which Arrow converts."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if type(value).__module__.startswith("PIL."):  # A mask or a depth map.
        value.save(file := io.BytesIO(), "PNG")
        return file.getvalue()
    return value
