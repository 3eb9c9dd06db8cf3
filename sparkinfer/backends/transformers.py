"""The plain transformers model, for whatever no tuned backend can honour."""

from collections.abc import Callable

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from sparkinfer.backends.base import Setup, generated
from sparkinfer.backends.pooling import Pooler
from sparkinfer.backends.torch_base import TorchBackend
from sparkinfer.models.loading import load_auto_tokenizer, load_network, quiet
from sparkinfer.sequences import Array, Sequences


class PaddedNetwork(nn.Module):
    """An encoder with its head, from padded ids to one float32 output."""

    def __init__(self, setup: Setup, dtype: torch.dtype, **loading: object) -> None:
        super().__init__()
        model = setup.model
        self.network = load_network(model.folder, model.card.head, model.trust_remote_code, dtype, **loading)
        self._spans = model.card.head == "span"
        self.pooler = Pooler(setup) if model.card.head == "embedding" else None

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        outputs = self.network(input_ids=input_ids, attention_mask=attention_mask, **types)
        first: Tensor = torch.stack(outputs[:2], dim=-1) if self._spans else outputs[0]
        return first.float() if self.pooler is None else self.pooler.forward(first, attention_mask)


class TransformersEncoder(TorchBackend):
    name = "transformers"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._card = setup.model.card
        self._network = PaddedNetwork(setup, self.dtype).to(self.device).eval()
        width = getattr(self._network.network.config, "hidden_size", 1024)
        self.max_tokens = self.token_budget(64 * width * self.dtype.itemsize, most=32768)
        self.max_rows = None if self._card.ignores_padding else 1

    @torch.inference_mode()
    def start(self, batch: Sequences) -> Callable[[], Array]:
        inputs = batch.padded(self._card.pad_id)
        wait = self.download(self._network(**{name: self.upload(ids) for name, ids in inputs.items()}))
        if self._card.per_token:
            return lambda: wait()[inputs["attention_mask"] == 1]
        return wait


class TransformersGenerator(TorchBackend):
    name = "transformers"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model = setup.model
        self._pad_id, self._causal = model.card.pad_id, model.card.is_causal
        self._ends = np.atleast_1d(setup.settings.get("eos_token_id", -1))
        self._network = load_network(model.folder, "text", model.trust_remote_code, self.dtype).to(self.device)
        with quiet():
            # Passed to generate instead, settings that equal transformers' defaults would lose to the model's.
            self._network.generation_config = transformers.GenerationConfig(
                **{"pad_token_id": self._pad_id, **setup.settings}
            )
        reads_text = setup.settings.get("stop_strings") or setup.settings.get("token_healing")
        self._tokenizer = load_auto_tokenizer(model.folder, model.trust_remote_code) if reads_text else None
        config, beams = self._network.config, setup.settings.get("num_beams", 1)
        config = config.get_text_config() if self._causal else config
        # A source token costs keys and values in each layer, for itself and for about two output tokens.
        cached = 6 * getattr(config, "num_hidden_layers", 24) * getattr(config, "hidden_size", 1024)
        self.max_tokens = self.token_budget(2 * beams * cached * self.dtype.itemsize, most=32768)
        if not self.on_gpu:  # Each step reads all the weights for a few rows, so a larger batch pays here.
            self.max_tokens = max(self.max_tokens * 8 // beams, self.max_tokens)
        # These settings would count a causal model's padding as part of its prompt.
        reads_padding = self._causal and any(map(setup.settings.get, ("min_length", "no_repeat_ngram_size")))
        # Older versions of 4 go on searching for a row that is done, as long as another in its batch is not.
        stops_together = transformers.__version__ < "5" and not hasattr(self._network, "_check_early_stop_heuristic")
        stops_together &= beams > 1 and setup.settings.get("early_stopping") is not True
        self.max_rows = 1 if reads_padding or stops_together or reads_text else 4096 // beams or 1

    @torch.inference_mode()
    def start(self, batch: Sequences) -> Callable[[], Array]:
        inputs = _padded_on_the_left(batch) if self._causal else batch.padded(self._pad_id)
        with quiet():
            outputs = self._network.generate(
                input_ids=self.upload(inputs["input_ids"]),
                attention_mask=self.upload(inputs["attention_mask"]),
                return_dict_in_generate=False,
                tokenizer=self._tokenizer,
            )
        rows = outputs[:, inputs["input_ids"].shape[1] if self._causal else 1 :].cpu().numpy()
        ended = np.isin(rows, self._ends)
        lengths = np.where(ended.any(axis=1), ended.argmax(axis=1) + 1, rows.shape[1])
        return lambda: generated(row[:length].tolist() for row, length in zip(rows, lengths, strict=True))


def _padded_on_the_left(batch: Sequences) -> dict[str, Array]:
    """Padded with each row's own first token, since a repetition penalty reads the padding too."""
    places = np.arange(-batch.lengths.max(), 0) + batch.lengths[:, None]
    ids = batch.ids[batch.starts[:, None] + np.maximum(places, 0)]
    return {"input_ids": ids.astype(np.int64), "attention_mask": (places >= 0).astype(np.int64)}
