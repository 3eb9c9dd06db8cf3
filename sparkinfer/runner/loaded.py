"""The models that this process holds. Spark reuses a worker for many tasks, and for any UDF."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

MOST_MODELS = 3


class _Closable(Protocol):
    def close(self) -> None: ...


Loaded = TypeVar("Loaded", bound=_Closable)

_loaded: OrderedDict[tuple[int | None, Hashable], Any] = OrderedDict()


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


def unload_all() -> None:
    while _loaded:
        _loaded.popitem()[1].close()
