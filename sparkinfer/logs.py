"""The library's logger."""

import logging
from collections.abc import Hashable

log = logging.getLogger("sparkinfer")
_said: set[Hashable] = set()


def warn_once(subject: Hashable, message: str) -> None:
    """Log a warning, unless this process has already warned about `subject`."""
    if subject not in _said:
        _said.add(subject)
        log.warning("sparkinfer: %s", message)
