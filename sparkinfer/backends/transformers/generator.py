"""Text generation with transformers' own `generate`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from sparkinfer.backends.base import BatchLimits, Request, Setup, generated
from sparkinfer.backends.key_value_budget import KeyValueBudget
from sparkinfer.backends.packed.layers.torch_model import TorchModel
from sparkinfer.backends.transformers.products import folder_to_load, use_fast_products
from sparkinfer.models.loading import load_auto_tokenizer, load_network, quiet
from sparkinfer.models.outputs import Output
from sparkinfer.sequences import Array, Sequences


class TransformersGenerator(TorchModel[Sequences]):
    backend = "transformers"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._model = model = setup.model
        self._pad_id, self._causal = model.spec.pad_id, model.spec.is_causal
        folder = folder_to_load(model, self.arithmetic)
        network = load_network(folder, Output.GENERATED_TOKENS, model.trust_remote_code, self.dtype)
        use_fast_products(network, model, self.arithmetic)
        self._network = network.to(self.device)
        self.log_arithmetic()
        self._budget = KeyValueBudget.of(setup.placement)

    def limits(self, request: Request) -> BatchLimits:
        settings, beams = request.settings, request.settings.get("num_beams", 1)
        # Each step reads all the weights for a few rows, so even on a CPU a large batch pays.
        tokens = 32768 if self.on_gpu else max(8192 // beams, 1024) * self.placement.threads
        # These settings would count a causal model's padding as part of its prompt.
        reads_padding = self._causal and any(map(settings.get, ("min_length", "no_repeat_ngram_size")))
        # Older versions of 4 go on searching for a row that is done, as long as another in its batch is not.
        stops_together = transformers.__version__ < "5" and not hasattr(self._network, "_check_early_stop_heuristic")
        stops_together &= beams > 1 and settings.get("early_stopping") is not True
        one_at_a_time = reads_padding or stops_together or _reads_text(request)
        fastest = BatchLimits(tokens, 1 if one_at_a_time else max(4096 // beams, 1))
        # generate copies the whole cache to reorder its beams.
        return self._budget.batch_limits(self._model.spec, settings, self.dtype.itemsize * min(beams, 2), fastest)

    @torch.inference_mode()
    def start(self, batch: Sequences, request: Request) -> Callable[[], Array]:
        inputs = _padded_on_the_left(batch) if self._causal else batch.padded(self._pad_id)
        with quiet():
            # Passed to generate instead, settings that equal transformers' defaults would lose to the model's.
            self._network.generation_config = transformers.GenerationConfig(
                **{"pad_token_id": self._pad_id, **request.settings}
            )
            outputs = self._network.generate(
                input_ids=self.upload(inputs["input_ids"]),
                attention_mask=self.upload(inputs["attention_mask"]),
                return_dict_in_generate=False,
                tokenizer=self._tokenizer if _reads_text(request) else None,
            )
        rows = outputs[:, inputs["input_ids"].shape[1] if self._causal else 1 :].cpu().numpy()
        ended = np.isin(rows, request.settings.get("eos_token_id", -1))
        lengths = np.where(ended.any(axis=1), ended.argmax(axis=1) + 1, rows.shape[1])
        return lambda: generated(row[:length].tolist() for row, length in zip(rows, lengths, strict=True))

    @cached_property
    def _tokenizer(self) -> Any:
        return load_auto_tokenizer(self._model.folder, self._model.trust_remote_code)


def _reads_text(request: Request) -> bool:
    return bool(request.settings.get("stop_strings") or request.settings.get("token_healing"))


def _padded_on_the_left(batch: Sequences) -> dict[str, Array]:
    """Padded with each row's own first token, since a repetition penalty reads the padding too."""
    places = np.arange(-batch.lengths.max(), 0) + batch.lengths[:, None]
    ids = batch.ids[batch.starts[:, None] + np.maximum(places, 0)]
    return {"input_ids": ids.astype(np.int64), "attention_mask": (places >= 0).astype(np.int64)}
