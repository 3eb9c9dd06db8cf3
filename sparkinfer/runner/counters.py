"""What happened during a run, in a form that adds up across tasks."""

from dataclasses import dataclass, field, fields


@dataclass
class Counters:
    rows: int = 0
    nulls: int = 0
    failures: int = 0
    cuts: int = 0
    """Rows of which some input or output was dropped."""
    tokens: int = 0
    unknown_tokens: int = 0
    batches: int = 0
    model_loads: int = 0
    memory_retries: int = 0
    backends: set[str] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)

    def __add__(self, other: "Counters") -> "Counters":
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return Counters(*(a | b if isinstance(a, set) else a + b for a, b in pairs))  # type: ignore[arg-type]
