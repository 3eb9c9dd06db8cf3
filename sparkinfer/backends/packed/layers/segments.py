"""The sum or the maximum over each sequence of a packed batch, for pooling."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sparkinfer.backends.packed.layers.trial import passes_trial

SegmentReduce = Callable[[Tensor, str, Tensor], Tensor]
"""Takes (tokens, width) values, "sum" or "max", and a layout's bounds. Tokens past the last bound are left out."""


def choose_reduce(device: torch.device) -> SegmentReduce:
    trials = partial(_trial, by_segment), partial(_trial, by_scatter)
    return by_segment if passes_trial("segment_reduce", *trials, [(12, 8)], device, torch.float32) else by_scatter


def by_segment(values: Tensor, how: str, bounds: Tensor) -> Tensor:
    """torch marks this operator as private, although its name does not show it."""
    return torch.segment_reduce(values, how, offsets=bounds, unsafe=True)


def by_scatter(values: Tensor, how: str, bounds: Tensor) -> Tensor:
    # The tokens of no sequence gather in one more row, which is dropped.
    rows = torch.bucketize(torch.arange(len(values), device=values.device), bounds[1:], right=True)
    reduced = values.new_zeros(len(bounds), values.shape[1])
    how = "amax" if how == "max" else how
    return reduced.scatter_reduce_(0, rows[:, None].expand_as(values), values, how, include_self=False)[:-1]


def _trial(reduce: SegmentReduce, values: Tensor) -> Tensor:
    """Three sequences, and then the empty one and the spare tokens with which a CUDA graph pads a batch."""
    bounds = torch.tensor([0, 5, 8, 9, 9], dtype=torch.int32, device=values.device)
    return torch.cat([reduce(values, how, bounds)[:3] for how in ("sum", "max")])
