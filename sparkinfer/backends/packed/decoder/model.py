"""A generating model as the runner knows it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from sparkinfer.backends.base import OVERFLOWED, BatchLimits, Request, Setup
from sparkinfer.backends.key_value_budget import KeyValueBudget
from sparkinfer.backends.packed.decoder.check import agrees
from sparkinfer.backends.packed.decoder.choices import ChoiceScorer
from sparkinfer.backends.packed.decoder.network import DecoderNetwork
from sparkinfer.backends.packed.decoder.precision import decoder_precisions, vocabulary_precision
from sparkinfer.backends.packed.decoder.scheduler import Budget, Scheduler
from sparkinfer.backends.packed.decoder.search import Constraints
from sparkinfer.backends.packed.decoder.settings import Settings
from sparkinfer.backends.packed.layers.torch_model import TorchModel
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.errors import DeviceError, RowError
from sparkinfer.models.grammar import grammar_of
from sparkinfer.models.stop_strings import StopStrings
from sparkinfer.sequences import Array, Sequences

_CPU_BEAMS, _GPU_BEAMS = 192, 1024
"""The beams of a step. More would not make its products faster."""


class PackedDecoder(TorchModel[Sequences]):
    backend = "packed"
    pads = False
    network_type = DecoderNetwork

    @torch.inference_mode()
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._model, sample = setup.model, setup.model.spec.sample_logits
        for precision in decoder_precisions(setup):
            self.use_arithmetic(replace(self.arithmetic, precision=precision, redoes_close_calls=False))
            weights = Weights(setup.model, self.arithmetic)
            self._network = self.network_type(setup.model, weights, vocabulary_precision(setup, precision), self.upload)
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
        try:
            with self.on_device():
                outputs = (self._score if request.settings.get("choices") else self._generate)(batch, request)
        finally:
            if self.on_gpu:  # An idle worker must not keep the cache from the others on its GPU.
                self.release_memory()
        return lambda: outputs

    def _score(self, batch: Sequences, request: Request) -> Array:
        scorer = ChoiceScorer(self._network, batch, Settings.of(request.settings), self._budget())
        scores = scorer.run()
        self.prefix_tokens_saved += scorer.prefix_tokens_saved
        return scores

    def _generate(self, batch: Sequences, request: Request) -> Array:
        given = request.settings
        constraints = Constraints(grammar_of(self._model, given), StopStrings.of(self._model, given))
        scheduler = Scheduler(self._network, batch, Settings.of(given), self._budget(), constraints)
        outputs = scheduler.run()
        if self.precision == "float32" and None in outputs:
            raise RowError("The model gave NaN or infinity, or the settings ban every token.")
        self.prefix_tokens_saved += scheduler.prefix_tokens_saved
        return np.fromiter((OVERFLOWED if ids is None else ids for ids in outputs), object)

    def _budget(self) -> Budget:
        memory = KeyValueBudget.of(self.placement)
        if not self.on_gpu:
            return Budget(memory, _CPU_BEAMS, tokens_a_pass=512)
        # Sampling holds several tensors of the logits' size.
        beams = min(_GPU_BEAMS, memory.usual // (32 * self._network.vocabulary.size))
        return Budget(memory, beams, tokens_a_pass=8192)
