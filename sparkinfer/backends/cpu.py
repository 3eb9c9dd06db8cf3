"""What the processor can do, as far as oneDNN may use it."""

import os

import torch

_PRIVATE_NAMES = {"avx512_vnni": "vnni"}
"""Before `get_capabilities`, torch had a private function for each of these, and spelled one differently."""
_ONEDNN_LEVELS = {
    "SSE41": (),
    "AVX": (),
    "AVX2": ("avx2",),
    "AVX2_VNNI": ("avx2",),
    "AVX2_VNNI_2": ("avx2",),
    "AVX512_CORE": ("avx2",),
    "AVX512_CORE_VNNI": ("avx2", "avx512_vnni"),
    "AVX512_CORE_BF16": ("avx2", "avx512_vnni", "avx512_bf16"),
    "AVX512_CORE_FP16": ("avx2", "avx512_vnni", "avx512_bf16"),
    "AVX10_1_512": ("avx2", "avx512_vnni", "avx512_bf16"),
}
"""What each value of ONEDNN_MAX_CPU_ISA leaves of the instructions that we ask about. Higher ones leave all."""


def has_avx2() -> bool:
    return _has("avx2")


def has_bfloat16() -> bool:
    return _has("avx512_bf16")


def has_int8() -> bool:
    return _has("avx512_vnni")


def has_amx() -> bool:
    return _has("amx_tile")


def _has(instructions: str) -> bool:
    level = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    if instructions not in _ONEDNN_LEVELS.get(level.upper(), [instructions]):
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(instructions))
    return bool(getattr(torch.cpu, f"_is_{_PRIVATE_NAMES.get(instructions, instructions)}_supported", bool)())
