"""A transformers encoder, on padded batches."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sparkinfer.backends import probe, sharing
from sparkinfer.backends.base import BatchLimits, Request, Setup
from sparkinfer.backends.packed.layers.arithmetic import Arithmetic
from sparkinfer.backends.packed.layers.torch_model import TorchModel
from sparkinfer.backends.pooling import Pooler, skipped_tokens
from sparkinfer.backends.transformers.products import folder_to_load, use_fast_products
from sparkinfer.models.image_features import text_vectors
from sparkinfer.models.loading import load_config, load_network
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import OWN_POOLING
from sparkinfer.sequences import Array, Sequences


class PaddedNetwork(nn.Module):
    """An encoder with its head, from padded ids to one float32 output."""

    def __init__(self, model: Model, dtype: torch.dtype, folder: Path | None = None, **loading: object) -> None:
        """`folder` holds another copy of the model's files."""
        super().__init__()
        assert model.spec.output is not None
        self.network = load_network(
            folder or model.folder, model.spec.output, model.trust_remote_code, dtype, **loading
        )
        self._spans = model.spec.output is Output.SPAN_LOGITS
        self.pooler = Pooler(model) if model.spec.output is Output.VECTOR else None
        self.skip = 0
        """The tokens at the start of each sequence that are not pooled."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        if self.pooler and self.pooler.modes == [OWN_POOLING]:
            inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **types}
            vectors: Tensor = self.pooler.finish(text_vectors(self.network, inputs))
            return vectors
        outputs = self.network(input_ids=input_ids, attention_mask=attention_mask, **types)
        first: Tensor = torch.stack(outputs[:2], dim=-1) if self._spans else outputs[0]
        return first.float() if self.pooler is None else self.pooler.forward(first, attention_mask, self.skip)


class TransformersEncoder(TorchModel[Sequences]):
    backend = "transformers"
    probes_half = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._spec = setup.model.spec
        width = getattr(load_config(setup.model.folder, setup.model.trust_remote_code), "hidden_size", 1024)
        self._network = self.build_network(setup, width, partial(_build, setup.model), partial(_probe, setup.model))
        tokens = self.token_budget(64 * width * self.dtype.itemsize, most=32768)
        self._limits = BatchLimits(tokens, None if self._spec.ignores_padding else 1)

    def limits(self, request: Request) -> BatchLimits:
        return self._limits

    @torch.inference_mode()
    def start(self, batch: Sequences, request: Request) -> Callable[[], Array]:
        self._network.skip = skipped_tokens(request)
        inputs = batch.padded(self._spec.pad_id)
        wait = self.download(self._network(**{name: self.upload(ids) for name, ids in inputs.items()}))
        if self.arithmetic.shared:
            sharing.trim_heap()
        if self._spec.per_token:
            return lambda: wait()[inputs["attention_mask"] == 1]
        return wait


def _build(model: Model, arithmetic: Arithmetic) -> PaddedNetwork:
    network = PaddedNetwork(model, arithmetic.dtype, folder_to_load(model, arithmetic))
    use_fast_products(network.network, model, arithmetic)
    return network.to(arithmetic.device).eval()


@torch.inference_mode()
def _probe(model: Model, network: PaddedNetwork) -> Array:
    """Row by row, since not every model takes padding."""
    batch, device = probe.probe_batch(model, model.spec.window, pair=False), network.network.device
    rows = [batch.take(np.array([row])).padded(model.spec.pad_id) for row in range(len(batch))]
    outputs = [network(**{name: torch.from_numpy(ids).to(device) for name, ids in row.items()}) for row in rows]
    return torch.cat([output.flatten() for output in outputs]).cpu().numpy()
