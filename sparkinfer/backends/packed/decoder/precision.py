"""The precisions at which the decoder runs."""

import torch

from sparkinfer.backends import cpu
from sparkinfer.backends.base import Setup
from sparkinfer.backends.packed.layers.int8 import int8_works

_OVERFLOW_FLOAT16 = ("t5", "mt5", "gemma")


def decoder_precisions(setup: Setup) -> list[str]:
    """Those to try, in order, until one agrees with the model."""
    if setup.precision not in ("auto", "fast"):
        return [setup.precision]
    fast, config = setup.precision == "fast", setup.model.spec.config
    if setup.placement.gpu is None:
        return [*(_narrow_on_cpu() if fast else ()), "float32"]
    stored = config.get("dtype") or config.get("torch_dtype")
    half = fast or stored in ("float16", "bfloat16")
    usable = {
        "bfloat16": half and torch.cuda.get_device_capability(setup.placement.gpu)[0] >= 8,
        "float16": half and config["model_type"] not in _OVERFLOW_FLOAT16,
    }
    if stored == "float16":
        usable = dict(reversed(usable.items()))
    return [*(precision for precision, works in usable.items() if works), "float32"]


def vocabulary_precision(setup: Setup, precision: str) -> str:
    """That of the product which shortlists the next words. If the user named a precision, everything has it."""
    if setup.precision != "auto" or setup.placement.gpu is not None:
        return precision
    return [*_narrow_on_cpu(), precision][0]


def _narrow_on_cpu() -> list[str]:
    """The quickest first. Beside AMX, quantizing costs more than it saves."""
    return ["int8"] * (not cpu.has_amx() and int8_works()) + ["bfloat16"] * cpu.has_bfloat16()
