"""The precision and the products that a model runs with.

They follow from the hardware, the model and the options. Nothing is timed, so a retried task gives the same numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from sparkinfer.backends import cpu, probe
from sparkinfer.backends.base import Setup
from sparkinfer.backends.packed.layers.int8 import BLOCK, int8_works
from sparkinfer.backends.packed.layers.linear import Linear, fastest_linear
from sparkinfer.models.outputs import ENCODER_OUTPUTS, Output
from sparkinfer.sequences import Array

Network = TypeVar("Network")

_CLOSE_CALL_MARGINS = {"bfloat16": 0.06, "int8": 0.15}
_HAVE_CLOSE_CALLS = ENCODER_OUTPUTS - {Output.VECTOR}


@dataclass(frozen=True)
class Arithmetic:
    device: torch.device
    precision: str
    """float32, float16, bfloat16 or int8."""
    shared: bool = False
    """Whether the weights stay in mapped files, of which a node's workers hold one copy between them."""
    redoes_close_calls: bool = False

    @classmethod
    def of(cls, setup: Setup) -> "Arithmetic":
        """The floating point arithmetic, which needs no look at the model's outputs."""
        device = torch.device(setup.placement.device)
        return cls(device, _floating_precision(setup, device), redoes_close_calls=setup.precision == "fast")

    @property
    def quantized(self) -> bool:
        return self.precision == "int8"

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations, and of the weights that are not quantized."""
        return torch.float32 if self.quantized else getattr(torch, self.precision)

    @property
    def linear(self) -> type[Linear]:
        """The floating point product."""
        return fastest_linear(self.device, self.dtype, self.shared)

    @property
    def close_call_margin(self) -> float:
        return _CLOSE_CALL_MARGINS.get(self.precision, 0.0) if self.redoes_close_calls else 0.0

    def __str__(self) -> str:
        if self.device.type != "cpu":
            return self.precision
        products = "torch's" if self.linear is Linear and not self.quantized else "oneDNN's"
        return f"{self.precision}, with {products} products on {'shared' if self.shared else 'private'} weights"


def build_fastest(
    setup: Setup, width: int, build: Callable[[Arithmetic], Network], run_probe: Callable[[Network], Array]
) -> tuple[Network, Arithmetic]:
    """The network in int8 if that is asked for, pays on this processor and keeps the outputs; else in floating point.

    `width` is the model's hidden size. `run_probe` gives a network's outputs for a few fixed inputs.
    """
    floating = Arithmetic.of(setup)
    if _int8_pays(setup, width):
        # Shared, since to prepack all the weights for four sentences would take longer than to run them.
        expected = run_probe(build(replace(floating, precision="float32", shared=True)))
        quantized = replace(floating, precision="int8")
        network = build(quantized)
        if probe.distance(run_probe(network), expected) <= probe.TOLERANCES["int8"]:
            return network, quantized
        del network
    return build(floating), floating


def _int8_pays(setup: Setup, width: int) -> bool:
    if setup.precision != "fast" or setup.placement.gpu is not None or setup.model.spec.output not in _HAVE_CLOSE_CALLS:
        return False
    # On a narrow model, or beside AMX, quantizing costs more than it saves over bfloat16.
    if (width < 768 and cpu.has_bfloat16()) or cpu.has_amx():
        return False
    return width % BLOCK == 0 and int8_works()


def _floating_precision(setup: Setup, device: torch.device) -> str:
    if setup.precision not in ("auto", "fast"):
        return setup.precision
    on_gpu, output = device.type == "cuda", setup.model.spec.output
    if on_gpu and output in ENCODER_OUTPUTS:
        return "float16"
    if setup.precision == "auto" or (output is Output.GENERATED_TOKENS and not on_gpu):
        return "float32"
    # T5 overflows float16, and emulated bfloat16 is slower than float32.
    native = torch.cuda.get_device_capability(device)[0] >= 8 if on_gpu else cpu.has_bfloat16()
    return "bfloat16" if native else "float32"
