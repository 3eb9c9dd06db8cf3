"""What the runner asks of a task."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
import pyarrow as pa

from sparkinfer.errors import ModelError, OptionError, RowError
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import Template
from sparkinfer.options import CommonOptions, LongText, OnError, Options
from sparkinfer.sequences import Array, Batch, Items, Sequences
from sparkinfer.tasks.windows import Windows, all_windows, truncated
from sparkinfer.tensors import TensorInput

has_content = re.compile(r"[^\s\x00-\x1f\x7f-\x9f\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]").search
"""Whether a text has more than white space and invisible characters."""

State = TypeVar("State")
Column = Sequence[Any]
"""Strings, the bytes of files, or an Arrow array of arrays: see `Task.reads`."""
Columns = Sequence[Column]


@dataclass
class Encoded(Generic[State]):
    batch: Batch
    owners: Array
    """The row of each of the batch's inputs, ascending."""
    cut: Array
    """For each row, whether part of its input or output was dropped. `decode` may set more."""
    state: State
    """What `decode` needs besides the outputs."""
    fallbacks: int = 0
    """The sentences that had to be translated another way. `decode` sets it."""
    failures: dict[int, str] = field(default_factory=dict)
    """The cause for each row whose outputs `decode` found to be of no use."""

    @classmethod
    def one_for_each_row(cls, batch: Batch, state: State) -> "Encoded[State]":
        return cls(batch, np.arange(len(batch)), np.zeros(len(batch), bool), state)

    @classmethod
    def without_model(cls, row_count: int, state: State) -> "Encoded[State]":
        """For rows whose results follow from `state` alone."""
        nothing = np.empty(0, np.int64)
        return cls(Items([], nothing), nothing, np.zeros(row_count, bool), state)

    @property
    def sequences(self) -> Sequences:
        """The batch of a task that encodes to token ids."""
        assert isinstance(self.batch, Sequences)
        return self.batch


class Refusal(RowError):
    """Raised by `encode` for the rows that it will not take. The runner asks again without them."""

    def __init__(self, causes: dict[int, str], rest: Encoded[Any] | None = None) -> None:
        """`rest` has the other rows, if they are encoded already."""
        super().__init__(*causes.values())
        self.causes, self.rest = causes, rest


class Task(ABC, Generic[State]):
    """Built on the driver, where it checks its arguments, and again on each worker."""

    name: ClassVar[str]
    output: ClassVar[Output | None]
    """What it needs of the model. None if only the tokenizer."""
    keywords: ClassVar[type] = CommonOptions
    default_long_text: ClassVar[LongText] = "window"
    default_on_error: ClassVar[OnError] = "raise"
    truncates_only_right: ClassVar[bool] = True
    model_is_optional: ClassVar[bool] = False

    result_type: pa.DataType
    signatures: tuple[tuple[str, ...], ...] = (("text",),)
    """The lists of columns that the task can be called with. Empty, until `fit_to`, if only the model knows."""
    reads: Literal["string", "binary", "array"] = "string"
    """The type of those columns."""
    also_reads: Literal["conversations", "any type"] | None = None
    """What it takes in place of a string. A value of any type reaches it cast to one."""
    prompt_tokens: int = 0
    """How many it adds to each row, where those may far outnumber the row's own."""
    blank: object = None
    """The result for a row whose text is blank."""
    samples: bool = False
    """Whether results are random draws, so that equal inputs may not share one."""
    also_embeds_text: bool = False
    """Whether a string column goes to the model's tower for text."""
    encodes_ahead: bool = False
    """Whether `encode` is slow, and may run in another thread while the model works on the chunk before."""
    threads: int = 1
    """The cores that `encode` may use. The runner sets it."""
    seed: int | None = None
    """With it, a row's draws follow from the row's place in its partition."""

    def __init__(self, model: Model, options: Options) -> None:
        self.model = model
        self.spec = model.spec
        self.long_text = options.long_text or self.default_long_text
        self.window = options.max_length or self.spec.window
        self.settings: dict[str, Any] = {}
        """What the backend needs to know besides the model, as JSON."""
        self.settled: dict[str, Any] = {}
        """Arguments that the driver worked out for itself, and that the workers must take as given."""
        if self.spec.max_positions and self.window > self.spec.max_positions:
            raise OptionError(
                f"max_length={self.window} is more than this model's {self.spec.max_positions} positions. "
                "Leave it out: long_text decides what happens to longer texts."
            )
        self.room(self.spec.tokenizer.single)

    @abstractmethod
    def encode(self, columns: Columns) -> Encoded[State]:
        """Rows, none of them null or blank, to the model's inputs: sequences that fit the window, say."""

    @abstractmethod
    def decode(self, encoded: Encoded[State], outputs: Array) -> pa.Array:
        """One value a row. `outputs` has an item for each sequence or, where the output is per token, each token."""

    def fit_to(self, max_length: int | None, tensor_inputs: Sequence[TensorInput]) -> None:
        """Takes in what only the loaded model knows: its attributes of these names."""
        self.window = min(self.window, max_length or self.window)

    def follow_up(self, encoded: Encoded[State], outputs: Array) -> Encoded[State] | None:
        """More to compute for the same rows, in the light of these outputs. `decode` comes when there is none."""
        return None

    def refuse_mistakes(self) -> None:
        """Refuses what would run, but cannot be what the caller means. A saved job is not asked, so it always opens."""
        if self.long_text == "truncate" and self.spec.tokenizer.truncates_left and self.truncates_only_right:
            raise OptionError(
                f"This tokenizer has truncation_side='left', and {self.name} can cut only a text's end. "
                "Leave long_text out, and nothing is cut."
            )

    def margins(self, encoded: Encoded[State], outputs: Array) -> Array:
        """For each sequence, the least gap in logits by which a label that it helps to choose has won."""
        return np.full(len(encoded.batch), np.inf)

    @cached_property
    def null_and_blank(self) -> pa.Array:
        """The results for a null row and for a blank one."""
        # Spark's pandas path has no null struct, only a struct of nulls, and both paths must agree.
        null: dict[str, None] | None = {} if pa.types.is_struct(self.result_type) else None
        return pa.array([null, null if self.blank is None else self.blank], self.result_type)

    @property
    def unknown_id(self) -> int | None:
        """A byte-level tokenizer has no unknown token, and may name a control token as that."""
        tokenizer = self.spec.tokenizer
        ends = self.spec.config.get("eos_token_id"), tokenizer.control_tokens.get("<|endoftext|>")
        return None if tokenizer.unknown_id in ends else tokenizer.unknown_id

    def text_columns(self, columns: Columns) -> Columns:
        """The columns in which blank text gives the blank result."""
        return columns if self.reads == "string" else []

    def known_good(self, width: int) -> Columns:
        """A row that fails only when the fault is not in the data."""
        return [["a"]] * width

    @property
    def pair_template(self) -> Template:
        if self.spec.tokenizer.pair is None:
            raise ModelError("This model's tokenizer does not take pairs of texts. Choose another model.")
        return self.spec.tokenizer.pair

    def require_offsets(self) -> None:
        if self.spec.tokenizer.kind != "tokenizers":
            raise ModelError(
                f"This model's tokenizer gives no character offsets, which {self.name} needs. "
                "Choose a model that has a tokenizer.json."
            )

    def room(self, template: Template, reserved: int = 0) -> int:
        """How many of the text's own tokens fit in a window."""
        room = self.window - template.size - reserved
        if room < 1:
            raise OptionError(
                f"A window of {self.window} tokens leaves no room for text beside {template.size + reserved} "
                "special and prompt tokens. Raise max_length."
            )
        return room

    def windows(self, tokens: Sequences, room: int) -> Windows:
        """All of each row or, if `long_text` does not ask for that, the part that the tokenizer would keep."""
        if self.long_text == "window":
            return all_windows(tokens, room)
        return truncated(tokens, room, self.spec.tokenizer.truncates_left)

    def cut_rows(self, lengths: Array, room: int | Array) -> Array:
        """Applies `long_text` to rows of these lengths: which of them are to be truncated."""
        over: Array = lengths > room
        if self.long_text == "error" and over.any():
            advice = "Pass long_text='window' or 'truncate' to process it."
            raise Refusal(
                {
                    int(row): f"The text has {lengths[row]} tokens, too many for a window of {self.window}. {advice}"
                    for row in np.flatnonzero(over)
                }
            )
        return over & (self.long_text == "truncate")


def list_array(values: pa.Array, counts: Array) -> pa.Array:
    """`values`, grouped into lists of these sizes."""
    offsets = np.zeros(len(counts) + 1, np.int32)
    counts.cumsum(out=offsets[1:])
    return pa.ListArray.from_arrays(offsets, values)


def softmax(logits: Array) -> Array:
    shifted: Array = np.exp(logits - logits.max(axis=-1, keepdims=True))
    shifted /= shifted.sum(axis=-1, keepdims=True)
    return shifted


def top_two_gap(logits: Array) -> Array:
    """How far the largest of each row is above the next."""
    if logits.shape[1] < 2:
        return np.full(len(logits), np.inf)
    best = np.partition(logits, -2, axis=1)
    gaps: Array = best[:, -1] - best[:, -2]
    return gaps
