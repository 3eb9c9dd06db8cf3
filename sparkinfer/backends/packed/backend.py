"""Feeds batches to the packed network."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch

from sparkinfer.backends.base import Setup
from sparkinfer.backends.packed.attention import Layout, by_length
from sparkinfer.backends.packed.families import FAMILIES
from sparkinfer.backends.packed.graphs import Graphs
from sparkinfer.backends.packed.network import Network
from sparkinfer.backends.torch_base import TorchBackend
from sparkinfer.sequences import Array, Sequences


class PackedEncoder(TorchBackend):
    name = "packed"
    pads = False

    @torch.inference_mode()
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._card = setup.model.card
        self._family = FAMILIES[self._card.config["model_type"]]
        self._network = Network(setup, self.device, self.dtype)
        self._graphs = None if self._network.attention is by_length else Graphs(self._network, self.device)
        # The widest moment holds the input, the projections and the expanded layer, in torch's round blocks.
        self.max_tokens = self.token_budget(16 * self._network.width * self.dtype.itemsize, most=65536)
        self.max_rows = 32768  # CUDA's grids stop at 65,535 sequences.

    @torch.inference_mode()
    def start(self, batch: Sequences) -> Callable[[], Array]:
        tokens = self._token_rows(batch)
        bounds = np.zeros(len(batch) + 1, np.int32)
        batch.lengths.cumsum(out=bounds[1:])
        with torch.cuda.device(self.device) if self.on_gpu else nullcontext():
            outputs = self._graphs.run(tokens, bounds) if self._graphs else None
            if outputs is None:
                layout = Layout(self.upload(bounds), int(batch.lengths.max()), batch.lengths.tolist())
                outputs = self._network(self.upload(tokens), layout)
            return self.download(outputs[: len(batch.ids) if self._card.per_token else len(batch)])

    def _token_rows(self, batch: Sequences) -> Array:
        tokens = np.empty((5, len(batch.ids)), np.int32)
        tokens[0] = batch.ids
        tokens[1] = tokens[3] = batch.positions()
        tokens[2] = 0 if batch.types is None else batch.types
        tokens[4] = batch.lengths.repeat(batch.lengths) - tokens[3]
        if self._family.positions_follow_padding:
            # As in transformers, a literal "<pad>" in the text takes no position.
            real = batch.ids != self._card.pad_id
            counted = real.cumsum()
            before = (counted - real)[batch.starts].repeat(batch.lengths)
            tokens[1] = (counted - before) * real + self._card.pad_id
        return tokens
