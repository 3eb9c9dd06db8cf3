"""What an entity tagger's labels mean, and how users name them."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sparkinfer.errors import OptionError
from sparkinfer.options import suggest

_POSITION = "[BIESLUM]"
"""Begin, inside, end, single, last, unit or middle."""
POSITIONS = f"^({_POSITION}[-_])+|[-_][BI]$"
"""What `normalize_label` leaves out. Spark's regular expressions read it too."""

_SYNONYMS = [
    {"PER", "PERS", "PERSON"},
    {"ORG", "ORGANISATION", "ORGANIZATION"},
    {"LOC", "LOCATION"},
    {"MISC", "MISCELLANEOUS"},
]


class Tag(NamedTuple):
    group: str
    position: str = "I"

    @property
    def opens(self) -> bool:
        return self.position in "BSU"

    @property
    def closes(self) -> bool:
        return self.position in "ELSU"


def read_tags(labels: Sequence[str]) -> list[Tag]:
    """The labels tell their scheme together: `E-MAIL` ends a `MAIL` only where some label can begin an entity."""
    if any(re.match("[BISU][-_].", label) for label in labels):
        return [Tag(x[2:], x[0]) if re.match(f"{_POSITION}[-_].", x) else Tag(x) for x in labels]
    if any(re.search(".[-_]I$", label) for label in labels):
        return [Tag(x[:-2], x[-1]) if re.search(f".[-_]{_POSITION}$", x) else Tag(x) for x in labels]
    return [Tag(label) for label in labels]


def parse_labels(labels: Sequence[str] | str) -> list[str]:
    """The groups that a user asks to mask, as `normalize_label` writes them. Commas may separate them."""
    given = list(labels) if isinstance(labels, Collection) and not isinstance(labels, str) else [labels]
    if not all(isinstance(label, str) for label in given):
        raise OptionError(f"labels must be strings, such as ['PER', 'LOC'], not {labels!r}.")
    names = [normalize_label(name) for label in given for name in label.split(",") if name.strip()]
    if not names:
        raise OptionError("labels names nothing, so nothing would be masked. Leave it out to mask every label.")
    return names


def normalize_label(label: str) -> str:
    """In capitals and without a position, so that `per` and `B-PER` both name `PER`."""
    return re.sub(POSITIONS, "", label.strip().upper())


def refuse_unknown(names: Sequence[str], groups: Collection[str]) -> None:
    known = set(map(normalize_label, groups))
    for name in names:
        if name not in known:
            raise OptionError(f"No entity is labelled {name!r}, so it would mask nothing. {suggest(name, known)}")


def with_synonyms(names: Sequence[str]) -> list[str]:
    """For labels that cannot be checked against a model: models spell the commonest ones in several ways."""
    return sorted(set(names).union(*(family for family in _SYNONYMS if not family.isdisjoint(names))))
