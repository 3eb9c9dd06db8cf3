"""What the runner asks of a backend and of the model that it loads, and what it gives them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple

import numpy as np

from sparkinfer.models.cache import Cache, Entry
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model
from sparkinfer.options import Options, Precision
from sparkinfer.sequences import Array, BatchType
from sparkinfer.tensors import TensorInput

OVERFLOWED = object()
"""In place of an output that is not an array of numbers, and so cannot show an overflow as NaN."""


@dataclass(frozen=True)
class Placement:
    """The hardware that one task may use."""

    gpu: int | None = None
    """A CUDA device of this process. None is the CPU."""
    threads: int = 1
    share: float = 1.0
    """The part of the GPU that is this task's."""

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


@dataclass(frozen=True)
class Request:
    """What one UDF asks of a model. It travels with each batch, so that UDFs can share the loaded weights."""

    window: int
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The task's own, as JSON: how to search, say, or which tokens to pool."""


@dataclass(frozen=True)
class Setup:
    """What decides which weights are loaded, in which form, and where."""

    model: Model
    precision: Precision
    placement: Placement = Placement()
    files: Mapping[str, Path] = field(default_factory=dict)
    """The folders that the driver prepared for the backend."""
    built_for: Request | None = None
    """Set only for a backend whose graph has the request built in."""


@dataclass(frozen=True)
class Order:
    """What the driver hands a backend to prepare."""

    model: Model
    model_key: str
    """The prepared model's key in the cache."""
    request: Request
    options: Options
    cache: Cache


class BatchLimits(NamedTuple):
    tokens: int | None
    """Padding included. None hands over a whole chunk of rows, for a model that schedules them itself."""
    rows: int | None = None


class LoadedModel(ABC, Generic[BatchType]):
    """Weights on a device. A worker keeps them for any UDF with the same `Setup`."""

    backend: ClassVar[str]
    precision: str
    max_length: int | None = None
    """The longest sequence, where that is less than the model could take."""
    tensor_inputs: Sequence[TensorInput] = ()
    """What a model of `Output.TENSORS` takes, which only loading it tells."""
    pads: bool = True
    close_call_margin: float = 0.0
    """A label that wins by a smaller gap in logits is a close call, which the runner redoes in float32."""
    tokens_that_fit: int | None = None
    """Set by the runner when a batch runs out of memory. Later batches stay within it."""
    prefix_tokens_saved: int = 0
    """Since it was loaded, the tokens that it did not compute because another prompt began with them."""

    @abstractmethod
    def limits(self, request: Request) -> BatchLimits: ...

    @abstractmethod
    def start(self, batch: BatchType, request: Request) -> Callable[[], Array]:
        """Begins a batch, sorted longest first. The function returned waits for the model's `Output`."""

    def use_threads(self, threads: int) -> None:
        """Called before each task: another model in this process may have changed a global setting."""

    def release_memory(self) -> None:
        """Gives back what a batch that ran out of memory left behind."""

    def peak_gpu_memory(self) -> int:
        """In bytes. 0 where the runtime does not tell."""
        return 0

    def close(self) -> None:
        """Frees the device. The model is not used afterwards."""


class Unsupported(Exception):
    """A backend cannot honour an order. The message is a clause that can follow "because"."""


class Backend(ABC):
    """A runtime, as the driver and the workers know it. Its module imports the runtime only in these methods."""

    name: ClassVar[str]
    outputs: ClassVar[frozenset[Output]]
    automatic: ClassVar[bool] = True
    """Whether backend="auto" may take it."""
    builds_in_request: ClassVar[bool] = False
    """Whether what it loads serves one request only."""
    needs_gpu: ClassVar[bool] = False
    may_give_way: ClassVar[bool] = False
    """Whether another stands in on a worker where this one cannot start, unless the user named it."""
    requirements: ClassVar[tuple[str, ...]] = ()
    """The packages that a worker needs for it, beyond those that every backend needs."""

    @abstractmethod
    def prepare(self, order: Order) -> dict[str, Entry]:
        """On the driver: what the backend needs besides the prepared model. Raises `Unsupported`."""

    @abstractmethod
    def load(self, setup: Setup) -> LoadedModel[Any]:
        """On a worker."""

    def leads_on_gpu(self, order: Order) -> bool:
        """Whether workers with a GPU should take it before the backend that was chosen. It then prepares there."""
        return False

    def runs_engine(self, file: str) -> bool:
        """Whether it can run this file of the user's in place of the model's weights."""
        return False

    def float32_fallback(self, setup: Setup) -> tuple["Backend", Setup]:
        """Where to redo the rows that overflow a narrower precision, or are too close for it to call."""
        return self, replace(setup, precision="float32")


def generated(rows: Iterable[list[int]]) -> Array:
    return np.fromiter(rows, object)
