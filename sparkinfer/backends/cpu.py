"""What the processor can do. torch keeps these questions private, so a missing one is a no."""

import torch


def has_bfloat16() -> bool:
    return _has("avx512_bf16")


def has_int8() -> bool:
    return _has("vnni")


def has_amx() -> bool:
    return _has("amx_tile")


def _has(instructions: str) -> bool:
    return bool(getattr(torch.cpu, f"_is_{instructions}_supported", bool)())
