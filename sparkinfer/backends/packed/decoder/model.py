"""A generating model as the runner knows it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from sparkinfer.backends.base import OVERFLOWED, BatchLimits, Request, Setup
from sparkinfer.backends.key_value_budget import KeyValueBudget
from sparkinfer.backends.packed.decoder.check import agrees
from sparkinfer.backends.packed.decoder.network import DecoderNetwork
from sparkinfer.backends.packed.decoder.precision import decoder_precisions, vocabulary_precision
from sparkinfer.backends.packed.decoder.scheduler import Budget, Scheduler
from sparkinfer.backends.packed.decoder.settings import Settings
from sparkinfer.backends.packed.layers.torch_model import TorchModel
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.errors import DeviceError, RowError
from sparkinfer.sequences import Array, Sequences

_CPU_BEAMS, _GPU_BEAMS = 192, 1024
"""The beams of a step. More would not make its products faster."""


class PackedDecoder(TorchModel[Sequences]):
    backend = "packed"
    pads = False

    @torch.inference_mode()
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        sample = setup.model.spec.sample_logits
        for precision in decoder_precisions(setup):
            self.use_arithmetic(replace(self.arithmetic, precision=precision, redoes_close_calls=False))
            weights = Weights(setup.model, self.arithmetic)
            self._network = DecoderNetwork(setup.model, weights, vocabulary_precision(setup, precision), self.upload)
            with self.on_device():
                if sample is None or agrees(self._network, sample, precision):
                    self.log_arithmetic()
                    return
            del self._network
        raise DeviceError(f"On {self.device}, the packed decoder's outputs differ from the model's.")

    def limits(self, request: Request) -> BatchLimits:
        return BatchLimits(tokens=None)

    @torch.inference_mode()
    def start(self, batch: Sequences, request: Request) -> Callable[[], Array]:
        settings = Settings.of(request.settings)
        try:
            with self.on_device():
                outputs = Scheduler(self._network, batch, settings, self._budget()).run()
        finally:
            if self.on_gpu:  # An idle worker must not keep the cache from the others on its GPU.
                self.release_memory()
        if self.precision == "float32" and None in outputs:
            raise RowError("The model gave NaN or infinity, or the settings ban every token.")
        return lambda: np.fromiter((OVERFLOWED if ids is None else ids for ids in outputs), object)

    def _budget(self) -> Budget:
        memory = KeyValueBudget.of(self.placement)
        if not self.on_gpu:
            return Budget(memory, _CPU_BEAMS, tokens_a_pass=512)
        # Sampling holds several tensors of the logits' size.
        beams = min(_GPU_BEAMS, memory.usual // (32 * self._network.vocabulary.size))
        return Budget(memory, beams, tokens_a_pass=8192)
