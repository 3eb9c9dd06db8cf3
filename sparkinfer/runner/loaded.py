"""The models that this process holds. Spark reuses a worker for many tasks, and for any UDF."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

MOST_MODELS = 3


class _Closable(Protocol):
    def close(self) -> None: ...


@dataclass
class Overflows:
    """How a model fares at float16."""

    in_a_row: int = 0
    """The inputs that overflowed, since the last batch in which most did not."""

    @property
    def are_the_rule(self) -> bool:
        """Once true, it stays so. It takes a few, or one odd row on its own would slow the worker for good."""
        return self.in_a_row >= 4

    def count(self, overflowed: int, total: int) -> None:
        if not self.are_the_rule:
            self.in_a_row = self.in_a_row + overflowed if overflowed * 2 > total else 0


Loaded = TypeVar("Loaded", bound=_Closable)

_loaded: OrderedDict[tuple[int | None, Hashable], Any] = OrderedDict()
overflows: defaultdict[Hashable, Overflows] = defaultdict(Overflows)
"""By identity. It outlives the loaded model."""


def get_or_load(identity: Hashable, gpu: int | None, load: Callable[[], Loaded]) -> Loaded:
    """Loads on first use. What is returned is good until the next call, which may evict it."""
    key = gpu, identity
    if key not in _loaded:
        # A worker that Spark moved to another GPU must not keep memory on one that is now another's.
        for other in [k for k in _loaded if gpu is not None and k[0] not in (None, gpu)]:
            _loaded.pop(other).close()
        while len(_loaded) >= MOST_MODELS:
            _loaded.popitem(last=False)[1].close()
        _loaded[key] = load()
    _loaded.move_to_end(key)
    loaded: Loaded = _loaded[key]
    return loaded


def unload(identity: Hashable, gpu: int | None) -> None:
    if model := _loaded.pop((gpu, identity), None):
        model.close()
