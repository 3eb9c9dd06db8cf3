"""What happened during a run, in a form that adds up across tasks."""

import html
import math
from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

_STEPS_A_DOUBLING = 8


@dataclass(repr=False)
class Counters:
    rows: int = 0
    nulls: int = 0
    failures: int = 0
    cuts: int = 0
    """Rows of which some input or output was dropped."""
    tokens: int = 0
    output_tokens: int = 0
    prefix_tokens_saved: int = 0
    """Those of `tokens` that were not computed, because another prompt began with them."""
    unknown_tokens: int = 0
    fallback_sentences: int = 0
    """Those whose first translation lost a protected span or a marker, and that were translated another way."""
    computed_tokens: int = 0
    padding_tokens: int = 0
    batches: int = 0
    batch_seconds: float = 0.0
    latencies: Counter[int] = field(default_factory=Counter)
    """Batches by their time, on a logarithmic scale."""
    model_loads: int = 0
    load_seconds: float = 0.0
    memory_retries: int = 0
    peak_gpu_bytes: int = 0
    backends: set[str] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)

    def __add__(self, other: "Counters") -> "Counters":
        total = Counters()
        for name in (f.name for f in fields(self)):
            a, b = getattr(self, name), getattr(other, name)
            setattr(total, name, max(a, b) if name == "peak_gpu_bytes" else a | b if isinstance(a, set) else a + b)
        return total

    def count_batch(self, seconds: float, tokens: int, padding: int) -> None:
        self.batches += 1
        self.batch_seconds += seconds
        self.latencies[round(math.log2(max(seconds, 1e-6)) * _STEPS_A_DOUBLING)] += 1
        self.computed_tokens += tokens
        self.padding_tokens += padding

    def latency(self, quantile: float) -> float:
        """Seconds, to within 5%."""
        seen = 0
        for step, count in sorted(self.latencies.items()):
            seen += count
            if seen >= quantile * self.batches:
                return float(2 ** (step / _STEPS_A_DOUBLING))
        return 0.0

    def numbers(self) -> dict[str, float]:
        """Every figure by name, as `mlflow.log_metrics` takes them."""
        tokens = ("tokens", "output_tokens", "prefix_tokens_saved", "unknown_tokens")
        counts = ("rows", "nulls", "failures", "cuts", *tokens, "fallback_sentences")
        return {
            **{name: getattr(self, name) for name in counts},
            "padding_share": self.padding_tokens / max(self.computed_tokens + self.padding_tokens, 1),
            "batches": self.batches,
            "batch_ms_mean": 1000 * self.batch_seconds / max(self.batches, 1),
            **{f"batch_ms_p{percent}": 1000 * self.latency(percent / 100) for percent in (50, 95, 99)},
            "model_loads": self.model_loads,
            "load_seconds": self.load_seconds,
            "memory_retries": self.memory_retries,
            "peak_gpu_mb": self.peak_gpu_bytes / 1e6,
        }

    def __repr__(self) -> str:
        return "\n".join(f"{name:<20}{value:>12}" for name, value in self.cells().items())

    def _repr_html_(self) -> str:
        rows = (f"<tr><th>{name}</th><td>{html.escape(value)}</td></tr>" for name, value in self.cells().items())
        return f"<table>{''.join(rows)}</table>"

    def cells(self) -> dict[str, str]:
        figures: dict[str, Any] = self.numbers()
        shown = {name: f"{value:,.2f}" if isinstance(value, float) else f"{value:,}" for name, value in figures.items()}
        return shown | {"backend": ", ".join(sorted(self.backends)), "device": ", ".join(sorted(self.devices))}
