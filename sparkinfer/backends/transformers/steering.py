"""Our constraints and seeds, as the hooks that `generate` takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from sparkinfer.backends.seeded_noise import gumbel_noise, step_keys
from sparkinfer.models.grammar import Grammar, banned_tokens, grammar_of
from sparkinfer.models.prepared import Model
from sparkinfer.models.stop_strings import StopStrings
from sparkinfer.sequences import Array, Sequences

OUR_SETTINGS = ("json_schema", "stop")
_WARPERS = {
    "temperature": (transformers.TemperatureLogitsWarper, 1),
    "top_k": (transformers.TopKLogitsWarper, 0),
    "top_p": (transformers.TopPLogitsWarper, 1),
    "min_p": (transformers.MinPLogitsWarper, 0),
    "typical_p": (transformers.TypicalLogitsWarper, 1),
    "epsilon_cutoff": (transformers.EpsilonLogitsWarper, 0),
    "eta_cutoff": (transformers.EtaLogitsWarper, 0),
}
"""In `generate`'s order, each with the value that turns it off."""


class Steering:
    """For one call of `generate`, whose decoder starts from `prompt_width` tokens."""

    def __init__(self, model: Model, settings: Mapping[str, Any], batch: Sequences, prompt_width: int) -> None:
        self._stop, self._prompt_width = StopStrings.of(model, settings), prompt_width
        grammar = grammar_of(model, settings)
        self._answers = _Answers(grammar, batch) if grammar else None
        processors: list[Any] = [self._answers.mask] if self._answers else []
        if "seed" in batch.per_row and settings.get("num_beams", 1) == 1:
            processors.append(_SeededDraw(settings, batch.per_row["seed"], prompt_width))
        criteria: list[Any] = [self._answers.advance] if self._answers else [self._is_stopped] if self._stop else []
        self.hooks = {
            "logits_processor": transformers.LogitsProcessorList(processors),
            "stopping_criteria": transformers.StoppingCriteriaList(criteria),
        }

    def trimmed(self, rows: list[list[int]]) -> list[list[int]]:
        """Without the padding that follows where a constraint ended a row."""
        if self._answers:
            return [row[:length] for row, length in zip(rows, self._answers.lengths, strict=True)]
        if not self._stop:
            return rows
        found = (self._stop.reached([row[: end + 1] for end in range(len(row))]) for row in rows)
        return [row[: ends.argmax() + 1] if ends.any() else row for row, ends in zip(rows, found, strict=True)]

    def _is_stopped(self, ids: Tensor, scores: object) -> Tensor:
        assert self._stop is not None
        return torch.from_numpy(self._stop.reached(ids[:, self._prompt_width :].tolist())).to(ids.device)


class _Answers:
    def __init__(self, grammar: Grammar, batch: Sequences) -> None:
        self._answers = list(map(grammar.begin, batch.per_row.get("beginning", [()] * len(batch))))
        self._ended, self.lengths = np.zeros(len(batch), bool), np.zeros(len(batch), np.int64)

    def mask(self, ids: Tensor, scores: Tensor) -> Tensor:
        rows = np.flatnonzero(~self._ended)
        banned = np.zeros(scores.shape, bool)
        if len(rows):
            banned[rows] = banned_tokens([self._answers[row] for row in rows], scores.shape[1])
        return scores.masked_fill(torch.from_numpy(banned).to(scores.device), -torch.inf)

    def advance(self, ids: Tensor, scores: object) -> Tensor:
        tokens = ids[:, -1].tolist()
        for row in np.flatnonzero(~self._ended).tolist():
            self._answers[row].write(tokens[row])
            self._ended[row] = self._answers[row].is_over
            self.lengths[row] += 1
        return torch.tensor(self._ended, device=ids.device)


class _SeededDraw:
    """Draws each row's token, and leaves `generate` no other. Its own draw would depend on the batch."""

    def __init__(self, settings: Mapping[str, Any], seeds: Array, prompt_width: int) -> None:
        given = {"top_k": 50, **settings}
        used = ((kind, given[name]) for name, (kind, off) in _WARPERS.items() if given.get(name) not in (None, off))
        self._warpers = [kind(value if kind is transformers.TopKLogitsWarper else float(value)) for kind, value in used]
        self._seeds, self._prompt_width = seeds, prompt_width

    def __call__(self, ids: Tensor, scores: Any) -> Tensor:
        for warper in self._warpers:
            scores = warper(ids, scores)
        best, tokens = scores.topk(int(scores.isfinite().sum(1).max()))
        keys = torch.from_numpy(step_keys(self._seeds, ids.shape[1] - self._prompt_width)).to(scores.device)
        drawn = tokens.gather(1, (best + gumbel_noise(keys, tokens)).argmax(1, keepdim=True))
        return torch.full_like(scores, -torch.inf).scatter_(1, drawn, 0)
