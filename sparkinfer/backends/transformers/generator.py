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
from sparkinfer.backends.transformers.choices import score_choices
from sparkinfer.backends.transformers.products import folder_to_load, use_fast_products
from sparkinfer.backends.transformers.steering import OUR_SETTINGS, Steering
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
        one_at_a_time = reads_padding or stops_together or _reads_text(request) or _samples_beams(request)
        fastest = BatchLimits(tokens, 1 if one_at_a_time else max(4096 // beams, 1))
        # generate copies the whole cache to reorder its beams, and we do for each choice.
        copies = 2 if beams > 1 or settings.get("choices") else 1
        if settings.get("choices"):  # A choice has its logits at all its tokens at once.
            fastest = fastest._replace(rows=max(512 // settings["max_new_tokens"], 1))
        return self._budget.batch_limits(self._model.spec, settings, self.dtype.itemsize * copies, fastest)

    @torch.inference_mode()
    def start(self, batch: Sequences, request: Request) -> Callable[[], Array]:
        inputs = _padded_on_the_left(batch) if self._causal else batch.padded(self._pad_id)
        ids, mask = self.upload(inputs["input_ids"]), self.upload(inputs["attention_mask"])
        if choices := request.settings.get("choices"):
            start_token = request.settings.get("decoder_start_token_id", request.settings.get("bos_token_id"))
            with quiet():
                return self.download(score_choices(self._network, ids, mask, start_token, choices))
        prompt_width = ids.shape[1] if self._causal else 1
        steering = Steering(self._model, request.settings, batch, prompt_width)
        settings = {name: value for name, value in request.settings.items() if name not in OUR_SETTINGS}
        settings.setdefault("pad_token_id", self._pad_id)
        # No hook can steer the draws of beams, so such a row is alone, and torch itself is seeded.
        seeds_torch = "seed" in batch.per_row and _samples_beams(request)
        with quiet(), torch.random.fork_rng([self.device] * self.on_gpu, enabled=seeds_torch):
            if seeds_torch:
                torch.manual_seed(int(batch.per_row["seed"][0]))
            # Passed to generate instead, settings that equal transformers' defaults would lose to the model's.
            self._network.generation_config = transformers.GenerationConfig(**settings)
            outputs = self._network.generate(
                input_ids=ids,
                attention_mask=mask,
                return_dict_in_generate=False,
                tokenizer=self._tokenizer if _reads_text(request) else None,
                **steering.hooks,
            )
        rows = outputs[:, prompt_width:].cpu().numpy()
        ended = np.isin(rows, request.settings.get("eos_token_id", -1))
        lengths = np.where(ended.any(axis=1), ended.argmax(axis=1) + 1, rows.shape[1])
        written = steering.trimmed([row[:length].tolist() for row, length in zip(rows, lengths, strict=True)])
        return lambda: generated(written)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_auto_tokenizer(self._model.folder, self._model.trust_remote_code)


def _samples_beams(request: Request) -> bool:
    return bool(request.settings.get("do_sample")) and request.settings.get("num_beams", 1) > 1


def _reads_text(request: Request) -> bool:
    return bool(request.settings.get("stop_strings") or request.settings.get("token_healing"))


def _padded_on_the_left(batch: Sequences) -> dict[str, Array]:
    """Padded with each row's own first token, since a repetition penalty reads the padding too."""
    places = np.arange(-batch.lengths.max(), 0) + batch.lengths[:, None]
    ids = batch.ids[batch.starts[:, None] + np.maximum(places, 0)]
    return {"input_ids": ids.astype(np.int64), "attention_mask": (places >= 0).astype(np.int64)}
