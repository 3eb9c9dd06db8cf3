"""A transformers encoder, on padded batches."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sparkinfer.backends.base import BatchLimits, Request, Setup
from sparkinfer.backends.pooling import Pooler, skipped_tokens
from sparkinfer.backends.torch_model import TorchModel
from sparkinfer.models.loading import load_network
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model
from sparkinfer.sequences import Array, Sequences


class PaddedNetwork(nn.Module):
    """An encoder with its head, from padded ids to one float32 output."""

    def __init__(self, model: Model, dtype: torch.dtype, **loading: object) -> None:
        super().__init__()
        assert model.spec.output is not None
        self.network = load_network(model.folder, model.spec.output, model.trust_remote_code, dtype, **loading)
        self._spans = model.spec.output is Output.SPAN_LOGITS
        self.pooler = Pooler(model) if model.spec.output is Output.VECTOR else None
        self.skip = 0
        """The tokens at the start of each sequence that are not pooled."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        outputs = self.network(input_ids=input_ids, attention_mask=attention_mask, **types)
        first: Tensor = torch.stack(outputs[:2], dim=-1) if self._spans else outputs[0]
        return first.float() if self.pooler is None else self.pooler.forward(first, attention_mask, self.skip)


class TransformersEncoder(TorchModel[Sequences]):
    backend = "transformers"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._spec = setup.model.spec
        self._network = PaddedNetwork(setup.model, self.dtype).to(self.device).eval()
        width = getattr(self._network.network.config, "hidden_size", 1024)
        tokens = self.token_budget(64 * width * self.dtype.itemsize, most=32768)
        self._limits = BatchLimits(tokens, None if self._spec.ignores_padding else 1)

    def limits(self, request: Request) -> BatchLimits:
        return self._limits

    @torch.inference_mode()
    def start(self, batch: Sequences, request: Request) -> Callable[[], Array]:
        self._network.skip = skipped_tokens(request)
        inputs = batch.padded(self._spec.pad_id)
        wait = self.download(self._network(**{name: self.upload(ids) for name, ids in inputs.items()}))
        if self._spec.per_token:
            return lambda: wait()[inputs["attention_mask"] == 1]
        return wait
