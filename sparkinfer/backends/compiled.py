"""Runs an encoder that is a compiled graph of padded inputs: our own export, or one that the user brings."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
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
USER_TOLERANCE = 0.1
"""Wide enough for a graph that the user has quantized."""
_LONGEST_SAMPLE = 128
"""Profiles that take more tokens than this share one sample, and one run of the source model."""


class CompiledEncoder(LoadedModel[Sequences]):
    def __init__(self, setup: Setup, inputs: Sequence[str], widths: Sequence[range]) -> None:
        """`widths` gives, for each of the graph's profiles, the sequence lengths that it takes."""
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
        self.max_length = max(lengths[-1] for lengths in widths)
        self._read: _Reader = lambda outputs, _: outputs[OUTPUT]
        self._knows_output = False
        shortest_text = self._spec.tokenizer.single.size + 1
        just_below = [lengths[0] - 1 for lengths in widths if lengths[0] > shortest_text]
        if not self._masked and any(self._width(length, None) > length for length in just_below):
            warn_once(
                ("unmasked", setup.files[USER_FILE]),
                "The engine has no attention_mask, so it reads its padding as text, and its answers for short "
                "texts differ from the model's. To avoid that, export it with attention_mask.",
            )

    @abstractmethod
    def submit(self, feeds: Arrays, profile: int | None) -> Callable[[], Arrays]:
        """Begins a run on that profile or, given None, on the one that suits it best."""

    def width_step(self, rows: int) -> int:
        """A batch of this many rows is padded to a multiple of this length."""
        return 1

    def start(self, batch: Sequences, request: Request) -> Callable[[], Array]:
        return partial(self._begin(batch, None), self._read)

    def check(self) -> None:
        """Refuses a graph that does not answer as the model does, and finds which output is the model's.

        Each profile has kernels of its own, so each is checked.
        """
        reference = cache(self._sample)
        for profile, lengths in enumerate(self._widths):
            if lengths[-1] <= self._spec.tokenizer.single.size:
                continue  # No text fits it, so it is never used.
            window = min(lengths[-1], self._spec.window, _LONGEST_SAMPLE)
            batch, expected = reference(window, 0 if self._masked else lengths[0])
            self._check_profile(profile, batch, expected)

    def _sample(self, window: int, least_length: int) -> tuple[Sequences, Array]:
        """Sample text, with padding read as text up to `least_length`, and the model's outputs for it."""
        batch = probe.probe_batch(self._setup.model, window, pair="token_type_ids" in self._roles.values())
        if batch.lengths.min() < least_length:
            batch = Sequences.of([ids + [self._spec.pad_id] * (least_length - len(ids)) for ids in batch.tolist()])
        return batch, reference_outputs(self._setup, batch, self._request)

    def _check_profile(self, profile: int, batch: Sequences, expected: Array) -> None:
        collect = self._begin(batch, profile)
        readers = [self._read]
        if not self._knows_output:
            feeds, _ = self._feeds(batch.take(np.array([0])), profile)
            readers = self._readers(self.submit(feeds, profile)())
        distances = [probe.distance(collect(reader), expected) for reader in readers]
        nearest = min(distances, default=float("inf"))
        if nearest > probe.TOLERANCES.get(self.precision, USER_TOLERANCE):
            raise self._mismatch(profile, nearest)
        self._read, self._knows_output = readers[distances.index(nearest)], True

    def _mismatch(self, profile: int, distance: float) -> EngineError:
        where = f" in profile {profile}" if len(self._widths) > 1 else ""
        found = "are not finite, or differ in shape from"
        if np.isfinite(distance):
            found = f"are {100 * distance:.3g}% away from"
        fix = "Pass precision='float32', or backend='auto'."
        if USER_FILE in self._setup.files:
            fix = "Pass the model that the engine was built from, or build the engine again."
            if self._setup.model.variant:
                fix += " An engine that pools for itself cannot follow pooling= or normalize=False."
        return EngineError(f"On sample text, the {self.backend} engine's outputs{where} {found} the model's. {fix}")

    def _begin(self, batch: Sequences, profile: int | None) -> Callable[[_Reader], Array]:
        parts = [batch]
        if not self._masked:
            # Such a graph gets no more padding than it must, so that a row does not depend on its neighbours.
            runs = groupby(range(len(batch)), lambda row: self._width(int(batch.lengths[row]), profile))
            parts = [batch.take(np.array(list(rows))) for _, rows in runs]
        begun = []
        for part in parts:
            feeds, mask = self._feeds(part, profile)
            begun.append((cache(self.submit(feeds, profile)), mask))

        def collect(read: _Reader) -> Array:
            outputs = [(read(wait(), mask), mask) for wait, mask in begun]
            rows = [values[mask == 1] if self._spec.per_token else values for values, mask in outputs]
            return np.concatenate(rows, dtype=np.float32)

        return collect

    def _feeds(self, batch: Sequences, profile: int | None) -> tuple[Arrays, Array]:
        """The graph's inputs, and the mask, which it may not take."""
        step = self.width_step(len(batch)) if self._masked else 1
        inputs = batch.padded(self._spec.pad_id, self._width(int(batch.lengths.max()), profile, step))
        if "token_type_ids" not in inputs:
            inputs["token_type_ids"] = np.zeros_like(inputs["input_ids"])
        elif "token_type_ids" not in self._roles.values() and inputs["token_type_ids"].any():
            raise EngineError(
                "This model tells a pair's texts apart by token_type_ids. Export the engine with that input."
            )
        return {name: inputs[role] for name, role in self._roles.items()}, inputs["attention_mask"]

    def _width(self, length: int, profile: int | None, step: int = 1) -> int:
        """The narrowest input that holds `length` tokens, rounded up to `step` as far as the graph allows."""
        allowed = self._widths if profile is None else [self._widths[profile]]
        wanted = min(math.ceil(length / step) * step, max(lengths[-1] for lengths in allowed))
        return min(max(lengths[0], wanted) for lengths in allowed if lengths[-1] >= wanted)

    def _readers(self, outputs: Arrays) -> list[_Reader]:
        """The ways in which these outputs could be the model's."""

        def named(name: str) -> _Reader:
            return lambda arrays, _: arrays[name]

        if self._spec.output is Output.SPAN_LOGITS and {"start_logits", "end_logits"} <= outputs.keys():
            return [lambda arrays, _: np.stack([arrays["start_logits"], arrays["end_logits"]], axis=-1)]
        readers = [named(name) for name, values in outputs.items() if values.ndim == 2 + self._spec.per_token]
        if self._spec.output is Output.VECTOR:
            width = self._spec.config.get("hidden_size") or self._spec.config.get("dim")
            readers += [self._pooling(name) for name, values in outputs.items() if values.shape[2:] == (width,)]
        return readers

    def _pooling(self, name: str) -> _Reader:
        """For a graph that ends at the hidden states, as most published ONNX files do."""
        import torch

        from sparkinfer.backends.pooling import Pooler, skipped_tokens

        pooler, skip = Pooler(self._setup.model).requires_grad_(False), skipped_tokens(self._request)
        return lambda arrays, mask: pooler.forward(torch.from_numpy(arrays[name]), torch.from_numpy(mask), skip).numpy()
