"""Feeds batches of images or of sound to a network that runs on torch."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from sparkinfer.backends import probe
from sparkinfer.backends.base import BatchLimits, Request, Setup
from sparkinfer.backends.packed.layers.arithmetic import Arithmetic
from sparkinfer.backends.packed.layers.torch_model import TorchModel
from sparkinfer.sequences import Array
from sparkinfer.tensors import Tensors

Network = Callable[[Mapping[str, Tensor]], Tensor]
"""It moves the inputs to its own device and precision."""

_VALUES_A_TOKEN = 3 * 16 * 16
"""Those of a usual patch."""


class MediaModel(TorchModel[Tensors]):
    pads = False

    def __init__(self, setup: Setup, build: Callable[[Arithmetic], Network]) -> None:
        super().__init__(setup)
        config = setup.model.spec.config
        width = config.get("vision_config", config).get("hidden_size")

        @torch.inference_mode()
        def run_probe(network: Network) -> Array:
            stacks = probe.probe_media(setup.model).stacks
            outputs = [network({name: torch.from_numpy(x) for name, x in stack.items()}) for stack in stacks]
            return np.concatenate([output.float().cpu().numpy() for output in outputs])

        self._network = self.build_network(setup, width, build, run_probe)
        tokens = self.token_budget(128 * (width or 1024) * self.dtype.itemsize, most=32768)
        self._limits = BatchLimits(tokens * _VALUES_A_TOKEN)

    def limits(self, request: Request) -> BatchLimits:
        return self._limits

    @torch.inference_mode()
    def start(self, batch: Tensors, request: Request) -> Callable[[], Array]:
        with self.on_device():
            return self.download(self._network({name: self.upload(x) for name, x in batch.stacked().items()}))
