"""The frequencies of rotary positions, from either spelling of their settings."""

import math

from sparkinfer.backends.base import Unsupported
from sparkinfer.backends.packed.blueprint import Config, Rotary


def rotary(settings: Config, head_size: int) -> Rotary:
    """`settings` holds `rope_theta`, and any scaling."""
    kind = settings.get("rope_type") or settings.get("type") or "default"
    if kind not in ("default", "linear", "llama3") or (settings.get("partial_rotary_factor") or 1) != 1:
        raise Unsupported(f"the packed backend lacks this model's kind of rotary positions ({kind})")
    frequencies = [settings["rope_theta"] ** (-channel / head_size) for channel in range(0, head_size, 2)]
    if kind == "linear":
        frequencies = [frequency / settings["factor"] for frequency in frequencies]
    if kind == "llama3":
        frequencies = [_llama3(frequency, settings) for frequency in frequencies]
    return Rotary(tuple(frequencies))


def _llama3(frequency: float, settings: Config) -> float:
    """Slows the channels that turned only a few times in the original window, and blends those between."""
    turns = settings["original_max_position_embeddings"] * frequency / (2 * math.pi)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    kept = min(max((turns - low) / (high - low), 0), 1)
    return float(frequency * (kept + (1 - kept) / settings["factor"]))
