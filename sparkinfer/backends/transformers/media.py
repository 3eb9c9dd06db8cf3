"""Any transformers model that classifies or embeds images, or classifies sound."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from sparkinfer.backends.base import Setup
from sparkinfer.backends.packed.layers.arithmetic import Arithmetic
from sparkinfer.backends.packed.layers.media_model import MediaModel
from sparkinfer.backends.pooling import Pooler
from sparkinfer.backends.transformers.products import folder_to_load, use_fast_products
from sparkinfer.models.image_features import image_vectors
from sparkinfer.models.loading import load_network
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model


class MediaNetwork(nn.Module):
    """A model with its head or its pooling, from its processor's tensors to one float32 output."""

    def __init__(self, model: Model, dtype: torch.dtype, folder: Path | None = None, **loading: object) -> None:
        """`folder` holds another copy of the model's files."""
        super().__init__()
        output = model.spec.output
        assert output is not None
        self.network = load_network(folder or model.folder, output, model.trust_remote_code, dtype, **loading)
        self.pooler = Pooler(model) if output is Output.VECTOR else None
        self._dtype = dtype

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        device = self.network.device
        inputs = {name: x.to(device, self._dtype if x.is_floating_point() else None) for name, x in inputs.items()}
        if self.pooler is None:
            logits: Tensor = self.network(**inputs, return_dict=True).logits
            return logits.float()
        vectors: Tensor = self.pooler.finish(image_vectors(self.network, inputs, self.pooler.modes))
        return vectors


class TransformersMediaEncoder(MediaModel):
    backend = "transformers"
    probes_half = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, partial(_build, setup.model))


def _build(model: Model, arithmetic: Arithmetic) -> MediaNetwork:
    network = MediaNetwork(model, arithmetic.dtype, folder_to_load(model, arithmetic))
    use_fast_products(network.network, model, arithmetic)
    return network.to(arithmetic.device).eval()
