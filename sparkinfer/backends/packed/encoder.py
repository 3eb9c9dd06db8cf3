"""Feeds batches to the packed network."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch

from sparkinfer.backends import probe
from sparkinfer.backends.base import BatchLimits, Request, Setup
from sparkinfer.backends.packed.cuda_graphs import CudaGraphs
from sparkinfer.backends.packed.layers.attention_kernels import Layout, by_length
from sparkinfer.backends.packed.layers.torch_model import TorchModel
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.backends.packed.network import Network
from sparkinfer.backends.pooling import skipped_tokens
from sparkinfer.sequences import Array, Sequences


class PackedEncoder(TorchModel[Sequences]):
    backend = "packed"
    pads = False

    @torch.inference_mode()
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._spec = setup.model.spec
        width = next(self._spec.config[key] for key in ("hidden_size", "d_model", "dim") if key in self._spec.config)
        self._graphs = None
        self._network = self.build_network(
            setup,
            width,
            lambda arithmetic: Network(setup.model, Weights(setup.model, arithmetic)),
            lambda network: self._run(network, probe.probe_batch(setup.model, self._spec.window, pair=False)).numpy(),
        )
        if self.on_gpu and by_length not in self._network.kernels.values():
            self._graphs = CudaGraphs(self._network, self.device)
        # The widest moment holds the input, the projections and the expanded layer, in torch's round blocks.
        tokens = self.token_budget(16 * width * self.dtype.itemsize, most=65536)
        if not self.on_gpu:
            tokens //= 2  # With no padding, products of this size are at their full rate already.
        self._limits = BatchLimits(tokens, rows=32768)  # CUDA's grids stop at 65,535 sequences.

    def limits(self, request: Request) -> BatchLimits:
        return self._limits

    @torch.inference_mode()
    def start(self, batch: Sequences, request: Request) -> Callable[[], Array]:
        with torch.cuda.device(self.device) if self.on_gpu else nullcontext():
            return self.download(self._run(self._network, batch, skipped_tokens(request)))

    def _run(self, network: Network, batch: Sequences, unpooled: int = 0) -> torch.Tensor:
        wanted = len(batch.ids) if self._spec.per_token else len(batch)
        batch = network.without_ignored_endings(batch)
        if not self.on_gpu:
            batch = _rounded_up(batch)
        tokens = network.token_rows(batch, unpooled)
        bounds = np.zeros(len(batch) + 1, np.int32)
        batch.lengths.cumsum(out=bounds[1:])
        outputs = self._graphs.run(tokens, bounds) if self._graphs else None
        if outputs is None:
            layout = Layout(self.upload(bounds), int(batch.lengths.max()), batch.lengths.tolist())
            outputs = network(self.upload(tokens), layout)
        return outputs[:wanted]


def _rounded_up(batch: Sequences) -> Sequences:
    """oneDNN compiles its kernels for each count of tokens. A spare sequence keeps the counts few."""
    spare = -len(batch.ids) % 8
    if not spare:
        return batch
    types = None if batch.types is None else np.pad(batch.types, (0, spare))
    return Sequences(np.pad(batch.ids, (0, spare)), np.append(batch.lengths, spare), types)
