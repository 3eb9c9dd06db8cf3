"""Feeds batches to the packed network."""

from collections.abc import Callable

import numpy as np
import torch

from sparkinfer.backends import probe
from sparkinfer.backends.base import BatchLimits, Request, Setup
from sparkinfer.backends.packed.architectures import describe
from sparkinfer.backends.packed.cuda_graphs import CudaGraphs
from sparkinfer.backends.packed.layers.attention_kernels import Layout, by_length
from sparkinfer.backends.packed.layers.packed_context import rounded_up
from sparkinfer.backends.packed.layers.rescaled_weights import RescaledWeights
from sparkinfer.backends.packed.layers.torch_model import TorchModel
from sparkinfer.backends.packed.network import Network
from sparkinfer.backends.pooling import skipped_tokens
from sparkinfer.sequences import Array, Sequences

_MOST_TOKENS_IN_A_GRAPH = 4096


class PackedEncoder(TorchModel[Sequences]):
    backend = "packed"
    pads = False

    @torch.inference_mode()
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._spec = setup.model.spec
        width = next(self._spec.config[key] for key in ("hidden_size", "d_model", "dim") if key in self._spec.config)
        self._graphs, rescaled = None, describe(self._spec).rescaled
        self._network = self.build_network(
            setup,
            width,
            lambda arithmetic: Network(setup.model, RescaledWeights(setup.model, arithmetic, rescaled)),
            lambda network: self._run(network, probe.probe_batch(setup.model, self._spec.window, pair=False)).numpy(),
        )
        if self.on_gpu and by_length not in self._network.kernels.values():
            self._graphs = CudaGraphs(self.device)
        # The widest moment holds the input, the projections and the expanded layer, in torch's round blocks.
        tokens = self.token_budget(16 * width * self.dtype.itemsize, most=65536)
        if not self.on_gpu:
            tokens //= 2  # With no padding, products of this size are at their full rate already.
        self._limits = BatchLimits(tokens, rows=32768)  # CUDA's grids stop at 65,535 sequences.

    def limits(self, request: Request) -> BatchLimits:
        return self._limits

    @torch.inference_mode()
    def start(self, batch: Sequences, request: Request) -> Callable[[], Array]:
        with self.on_device():
            return self.download(self._run(self._network, batch, skipped_tokens(request)))

    def _run(self, network: Network, batch: Sequences, unpooled: int = 0) -> torch.Tensor:
        wanted = len(batch.ids) if self._spec.per_token else len(batch)
        batch = network.without_ignored_endings(batch)
        if not self.on_gpu:
            batch = rounded_up(batch)
        tokens = network.token_rows(batch, unpooled)
        bounds = batch.bounds()
        outputs = self._replay(self._graphs, tokens, bounds) if self._graphs else None
        if outputs is None:
            layout = Layout(self.upload(bounds), int(batch.lengths.max()), batch.lengths.tolist())
            outputs = network(self.upload(tokens), layout)
        return outputs[:wanted]

    def _replay(self, graphs: CudaGraphs, tokens: Array, bounds: Array) -> torch.Tensor | None:
        """A graph freezes its shapes, so the batch is rounded up with empty sequences and tokens of no sequence."""
        count, rows = tokens.shape[1], len(bounds) - 1
        # There is always a spare token, for the empty sequences to start at.
        all_tokens, all_rows = max(1 << count.bit_length(), 32), 1 << (rows - 1).bit_length()
        if all_tokens > _MOST_TOKENS_IN_A_GRAPH:
            return None
        padded_tokens, padded_bounds = np.zeros((len(tokens), all_tokens), np.int32), np.full(all_rows + 1, count)
        padded_tokens[:, :count], padded_bounds[: len(bounds)] = tokens, bounds

        def compute(tokens: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
            return self._network(tokens, Layout(bounds, all_tokens, [])).float()

        return graphs.run((all_tokens, all_rows), [padded_tokens, padded_bounds], compute)
