"""Prompts that begin alike share the slots of that beginning."""

import numpy as np

from sparkinfer.backends.packed.decoder.cache import KeyValueCache
from sparkinfer.backends.packed.decoder.passes import Unread
from sparkinfer.sequences import Array

_NOTHING = Unread(np.empty(0, np.int32), np.empty(0, np.int32), 0)


def sharing_order(prompts: list[Array]) -> list[int]:
    """The order in which each prompt follows the one with which it shares most."""
    return sorted(range(len(prompts)), key=lambda number: prompts[number].tobytes())


class Prefixes:
    """Keeps the last prompt's slots, even when its input has ended, for the next to share."""

    def __init__(self, cache: KeyValueCache) -> None:
        self._cache, self._last = cache, _NOTHING

    def shared_tokens(self, ids: Array) -> int:
        """How many tokens a prompt would take over from the last."""
        count = min(len(ids) - 1, len(self._last.ids))
        differing = np.flatnonzero(ids[:count] != self._last.ids[:count])
        return int(differing[0]) if len(differing) else count

    def place(self, ids: Array) -> Unread:
        """Slots for all but the prompt's last token, which is left for its first step. The caller releases them."""
        prefix = self._cache.share(self._last.slots[: self.shared_tokens(ids)])
        self.forget()
        own = self._cache.take(len(ids) - 1 - len(prefix))
        self._last = Unread(ids[:-1], self._cache.share(np.concatenate([prefix, own])), len(prefix))
        return self._last

    def forget(self) -> bool:
        """Lets go of the last prompt, and tells whether there was one."""
        slots, self._last = self._last.slots, _NOTHING
        self._cache.release(slots)
        return len(slots) > 0
