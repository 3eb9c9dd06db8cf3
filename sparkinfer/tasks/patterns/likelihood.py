"""How likely some characters are to be a kind of value, by their spelling alone."""

from enum import IntEnum


class Likelihood(IntEnum):
    NO = 0
    IF_NAMED = 1
    """Only after a word such as "phone"."""
    LIKELY = 2
    """Unless after a word such as "order"."""
    CERTAIN = 3
