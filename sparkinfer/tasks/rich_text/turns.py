"""How the code that translates one sentence talks to the model.

It is a generator, which yields the texts that it wants translated and is sent their translations. The task can then
put the texts of many sentences into one batch.
"""

from collections.abc import Generator
from typing import NamedTuple, TypeVar


class Translated(NamedTuple):
    text: str
    is_cut: bool
    """Whether some of the source or of its translation was lost."""


_Returned = TypeVar("_Returned")
Turns = Generator[list[str], list[Translated], _Returned]


def translate_alone(fragments: list[str]) -> Turns[list[Translated]]:
    """Without the full stop that a model adds to a few words, as if they were a sentence."""
    outputs = (yield fragments) if fragments else []
    return [
        output._replace(text=output.text.strip() if fragment[-1] in ".。" else output.text.strip().rstrip(".。"))
        for fragment, output in zip(fragments, outputs, strict=True)
    ]
