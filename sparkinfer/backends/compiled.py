"""Runs an encoder that is a compiled graph of padded inputs: our own export, or one that the user brings."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import numpy as np

from sparkinfer.backends import probe
from sparkinfer.backends.base import LoadedModel, Request, Setup
from sparkinfer.backends.reference import reference_outputs
from sparkinfer.errors import EngineError
from sparkinfer.logs import warn_once
from sparkinfer.models.outputs import Output
from sparkinfer.sequences import Array, Sequences
from sparkinfer.tensors import Arrays

_Reader = Callable[[Arrays, Array], Array]
"""From a graph's outputs and the batch's mask to the model's output."""

USER_FILE = "engine"
OUTPUT = "output"
_ROLES = {
    "input_ids": "input_ids",
    "attention_mask": "attention_mask",
    "input_mask": "attention_mask",
    "token_type_ids": "token_type_ids",
    "segment_ids": "token_type_ids",
}
_USER_TOLERANCE = 0.1
"""Wide enough for a graph that the user has quantized."""


class CompiledEncoder(LoadedModel[Sequences]):
    def __init__(self, setup: Setup, inputs: Sequence[str], widths: Sequence[tuple[int, int]]) -> None:
        """`widths` are the ranges of sequence lengths that the graph takes."""
        self._setup, self._spec = setup, setup.model.spec
        assert setup.built_for is not None
        self._request = setup.built_for
        roles = ["input_ids"] if len(inputs) == 1 else [_ROLES.get(name.partition(":")[0], "") for name in inputs]
        if not all(roles) or "input_ids" not in roles:
            raise EngineError(
                f"The engine's inputs are {list(inputs)}. Export it with input_ids and, optionally, "
                "attention_mask and token_type_ids; or run it on array columns with tensorrt_udf."
            )
        self._roles = dict(zip(inputs, roles, strict=True))
        self._masked = "attention_mask" in roles
        self._widths = widths
        self.max_length = max(high for _, high in widths)
        self._read: _Reader = lambda outputs, _: outputs[OUTPUT]
        if not self._masked and any(low > self._spec.tokenizer.single.size + 1 for low, _ in widths):
            warn_once(
                ("unmasked", setup.files[USER_FILE]),
                "The engine has no attention_mask, so it reads its padding as text, and its answers for short "
                "texts differ from the model's. To avoid that, export it with attention_mask.",
            )

    @abstractmethod
    def submit(self, feeds: Arrays) -> Callable[[], Arrays]: ...

    def width(self, length: int) -> int:
        """The narrowest input that holds `length` tokens."""
        return min(max(low, length) for low, high in self._widths if high >= length)

    def start(self, batch: Sequences, request: Request) -> Callable[[], Array]:
        return partial(self._begin(batch), self._read)

    def check(self) -> None:
        """Refuses a graph that does not answer as the model does, and finds which output is the model's."""
        assert self.max_length is not None
        window = min(self.max_length, self._spec.window)
        batch = probe.probe_batch(self._setup.model, window, pair="token_type_ids" in self._roles.values())
        batch = batch if self._masked else self._with_padding_as_text(batch)
        expected = reference_outputs(self._setup, batch, self._request)
        readers = self._readers(self.submit(self._feeds(batch.take(np.array([0])))[0])())
        collect = self._begin(batch)
        distances = [probe.distance(collect(reader), expected) for reader in readers]
        nearest = min(distances, default=float("inf"))
        if nearest > probe.TOLERANCES.get(self.precision, _USER_TOLERANCE):
            found = (
                f"are {nearest:.0%} away from" if np.isfinite(nearest) else "are not finite, or differ in shape from"
            )
            fix = (
                "Pass the model that the engine was built from, or build the engine again."
                if USER_FILE in self._setup.files
                else "Pass precision='float32', or backend='auto'."
            )
            raise EngineError(f"On sample text, the {self.backend} engine's outputs {found} the model's. {fix}")
        self._read = readers[distances.index(nearest)]

    def _begin(self, batch: Sequences) -> Callable[[_Reader], Array]:
        parts = [batch]
        if not self._masked:
            # Such a graph gets no more padding than it must, so that a row does not depend on its neighbours.
            runs = groupby(range(len(batch)), lambda row: self.width(int(batch.lengths[row])))
            parts = [batch.take(np.array(list(rows))) for _, rows in runs]
        begun = [(self.submit(feeds), mask) for feeds, mask in map(self._feeds, parts)]
        finished: list[Arrays] = []

        def collect(read: _Reader) -> Array:
            finished[:] = finished or [wait() for wait, _ in begun]
            outputs = [(read(arrays, mask), mask) for arrays, (_, mask) in zip(finished, begun, strict=True)]
            rows = [values[mask == 1] if self._spec.per_token else values for values, mask in outputs]
            return np.concatenate(rows, dtype=np.float32)

        return collect

    def _feeds(self, batch: Sequences) -> tuple[Arrays, Array]:
        inputs = batch.padded(
            self._spec.pad_id, self.padded_width(batch) if self._masked else self.width(batch.lengths.max())
        )
        if "token_type_ids" not in inputs:
            inputs["token_type_ids"] = np.zeros_like(inputs["input_ids"])
        elif "token_type_ids" not in self._roles.values() and inputs["token_type_ids"].any():
            raise EngineError(
                "This model tells a pair's texts apart by token_type_ids. Export the engine with that input."
            )
        return {name: inputs[role] for name, role in self._roles.items()}, inputs["attention_mask"]

    def padded_width(self, batch: Sequences) -> int:
        return self.width(int(batch.lengths.max()))

    def _with_padding_as_text(self, batch: Sequences) -> Sequences:
        rows = [ids + [self._spec.pad_id] * (self.width(len(ids)) - len(ids)) for ids in batch.tolist()]
        return Sequences.of(rows)

    def _readers(self, outputs: Arrays) -> list[_Reader]:
        """The ways in which these outputs could be the model's."""

        def named(name: str) -> _Reader:
            return lambda arrays, _: arrays[name]

        if self._spec.output is Output.SPAN_LOGITS and {"start_logits", "end_logits"} <= outputs.keys():
            return [lambda arrays, _: np.stack([arrays["start_logits"], arrays["end_logits"]], axis=-1)]
        readers = [named(name) for name, values in outputs.items() if values.ndim == 2 + self._spec.per_token]
        if self._spec.output is Output.VECTOR:
            width = self._spec.config.get("hidden_size") or self._spec.config.get("dim")
            readers += [self._pooling(name) for name, v in outputs.items() if v.ndim == 3 and v.shape[2] == width]
        return readers

    def _pooling(self, name: str) -> _Reader:
        """For a graph that ends at the hidden states, as most published ONNX files do."""
        import torch

        from sparkinfer.backends.pooling import Pooler, skipped_tokens

        pooler, skip = Pooler(self._setup.model).requires_grad_(False), skipped_tokens(self._request)
        return lambda arrays, mask: pooler.forward(torch.from_numpy(arrays[name]), torch.from_numpy(mask), skip).numpy()
