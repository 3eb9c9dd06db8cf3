"""What the runner asks of a backend, and what it gives one to load."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sparkinfer.models.prepared import Model
from sparkinfer.options import Precision
from sparkinfer.sequences import Array, Sequences


@dataclass(frozen=True)
class Placement:
    """The hardware that one task may use."""

    gpu: int | None = None
    """A CUDA device of this process. None is the CPU."""
    threads: int = 1
    share: float = 1.0
    """The part of the card that is this task's."""

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


@dataclass(frozen=True)
class Setup:
    model: Model
    settings: Mapping[str, Any]
    window: int
    precision: Precision
    placement: Placement = Placement()
    files: Mapping[str, Path] = field(default_factory=dict)
    """The folders that the driver prepared for the backend."""


class Backend(ABC):
    name: str
    precision: str
    max_tokens: int
    """The tokens in a batch, padding included. The runner lowers it when memory runs out."""
    max_rows: int | None = None
    max_length: int | None = None
    """The longest sequence, where that is less than the model could take."""
    pads: bool = True
    doubt: float = 0.0
    """A label that wins by a smaller gap in logits is a close call, which the runner redoes in float32."""

    @abstractmethod
    def start(self, batch: Sequences) -> Callable[[], Array]:
        """Begins a batch, sorted longest first. The function returned waits for the outputs.

        They are float32, an item for each sequence or, from a token head, each token. Generated ids come as
        an object array of lists, without the decoder's start token and with the end token if it was reached.
        """

    def use_threads(self, threads: int) -> None:  # noqa: B027
        """Called before each task: another model in this process may have changed a global setting."""

    def release_memory(self) -> None:  # noqa: B027
        """Gives back what a batch that ran out of memory left behind."""

    def peak_gpu_memory(self) -> int:
        """In bytes. 0 where the runtime does not tell."""
        return 0

    def close(self) -> None:  # noqa: B027
        """Frees the device. The backend is not used afterwards."""


class NoBackend(Backend):
    """For a task that needs only the tokenizer, and so has no sequences to run."""

    name, precision, max_tokens = "tokenizer", "none", 1

    def start(self, batch: Sequences) -> Callable[[], Array]:
        raise AssertionError("A task with no model made a batch.")


def generated(rows: Iterable[list[int]]) -> Array:
    return np.fromiter(rows, object)
