"""The precision and the products that a model runs with.

They follow from the hardware, the model and the options. Nothing is timed, so a retried task gives the same numbers.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch

from sparkinfer.backends import cpu, probe, sharing
from sparkinfer.backends.base import Setup
from sparkinfer.backends.packed.layers.int8 import BLOCK, int8_works
from sparkinfer.backends.packed.layers.linear import Linear, fastest_linear
from sparkinfer.logs import log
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
    prepacked: bool = False
    """Whether each worker lays out a private copy of the weights for oneDNN."""
    redoes_close_calls: bool = False

    @classmethod
    def of(cls, setup: Setup) -> "Arithmetic":
        """The floating point arithmetic that comes first, before any look at the model's outputs."""
        device, on_cpu = torch.device(setup.placement.device), setup.placement.gpu is None
        shared = on_cpu and sharing.should_share(setup.model, setup.placement.threads)
        precision = _floating_precisions(setup)[0]
        return cls(device, precision, shared, on_cpu and not shared, redoes_close_calls=setup.precision == "fast")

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
        return fastest_linear(self.device, self.dtype, self.prepacked)

    @property
    def close_call_margin(self) -> float:
        return _CLOSE_CALL_MARGINS.get(self.precision, 0.0) if self.redoes_close_calls else 0.0

    def __str__(self) -> str:
        if self.device.type != "cpu":
            return self.precision
        products = "torch's" if self.linear is Linear and not self.quantized else "oneDNN's"
        return f"{self.precision}, with {products} products on {'shared' if self.shared else 'private'} weights"


def build_fastest(
    setup: Setup,
    width: int | None,
    build: Callable[[Arithmetic], Network],
    run_probe: Callable[[Network], Array],
    probes_half: bool,
) -> tuple[Network, Arithmetic]:
    """The network at the fastest precision that the options allow, the device has and the model bears.

    `width` is the model's hidden size, without which int8 is not used. `run_probe` gives a network's outputs for a
    few fixed inputs, which are compared with those of float32 on the CPU: for int8 always, and with
    `probes_half` for half precision too.
    """
    first, expected = Arithmetic.of(setup), None
    *narrower, last = ["int8"] * _int8_pays(setup, width) + _floating_precisions(setup)
    for precision in narrower:
        arithmetic = replace(first, precision=precision)
        if not (arithmetic.quantized or probes_half):
            return build(arithmetic), arithmetic
        if expected is None:
            # To prepack all the weights for a few inputs would take longer than to run them.
            expected = _probed(run_probe, build(Arithmetic(torch.device("cpu"), "float32", first.shared)))
        if not np.isfinite(expected).all():
            break
        network = build(arithmetic)
        distance = probe.distance(_probed(run_probe, network), expected)
        if distance <= probe.TOLERANCES[precision]:
            return network, arithmetic
        log.info("Not using %s, whose outputs in a probe lie %.2g from those of float32", precision, distance)
        del network
        gc.collect()  # A GPU may not hold two of them.
    arithmetic = replace(first, precision=last)
    return build(arithmetic), arithmetic


def _probed(run_probe: Callable[[Network], Array], network: Network) -> Array:
    """NaN for a model that lacks an operator at this precision, or cannot take the probe's input."""
    try:
        return run_probe(network)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        log.info("The probe of a precision raised %r", error)
        return np.full(1, np.nan)


def _int8_pays(setup: Setup, width: int | None) -> bool:
    if setup.precision != "fast" or setup.placement.gpu is not None or setup.model.spec.output not in _HAVE_CLOSE_CALLS:
        return False
    # On a narrow model, or beside AMX, quantizing costs more than it saves over bfloat16.
    if width is None or (width < 768 and cpu.has_bfloat16()) or cpu.has_amx():
        return False
    return width % BLOCK == 0 and int8_works()


def _floating_precisions(setup: Setup) -> list[str]:
    """Those to try, in order. The last is taken on trust."""
    if setup.precision not in ("auto", "fast"):
        return [setup.precision]
    fast, spec, gpu = setup.precision == "fast", setup.model.spec, setup.placement.gpu
    generates = spec.output is Output.GENERATED_TOKENS or (
        spec.pipeline is not None and (setup.model.folder / "generation_config.json").exists()
    )
    if gpu is None:
        # Emulated bfloat16 is slower than float32.
        half = fast and spec.output is not Output.GENERATED_TOKENS and cpu.has_bfloat16()
        return ["bfloat16"] if half and generates else ["bfloat16"] * half + ["float32"]
    has_bfloat16 = torch.cuda.get_device_capability(gpu)[0] >= 8
    if generates:  # T5 overflows float16.
        return ["bfloat16" if fast and has_bfloat16 else "float32"]
    bears_float16 = not spec.overflows_float16
    return ["float16"] * bears_float16 + ["bfloat16"] * has_bfloat16 + ["float32"]
