"""From hidden states to sentence vectors, for padded and for packed batches."""

from collections.abc import Callable

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from sparkinfer.backends.base import Request
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import DENSE_FILE

Reduce = Callable[[Tensor, str], Tensor]
"""The "sum" or "max" over the tokens of each sequence."""


def skipped_tokens(request: Request) -> int:
    """How many tokens at the start of each sequence are a prompt that is not pooled."""
    return int(request.settings.get("unpooled_tokens", 0))


class Pooler(nn.Module):
    """Works in float32, whatever the encoder's precision: a long sum overflows float16."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        pooling = model.spec.pooling
        assert pooling is not None
        self.modes = pooling.modes
        weights = load_file(model.folder / DENSE_FILE) if set(pooling.steps) - {"normalize"} else {}
        self.finish = nn.Sequential()
        for i, step in enumerate(pooling.steps):
            if step == "normalize":
                self.finish.append(_Normalize())
                continue
            own = {name: weights[f"{i}.{name}"] for name in ("weight", "bias") if f"{i}.{name}" in weights}
            linear = nn.Linear(own["weight"].shape[1], own["weight"].shape[0], bias="bias" in own)
            linear.load_state_dict(own)
            self.finish.extend(nn.Sequential(linear, getattr(nn, step)()))

    def forward(self, hidden: Tensor, mask: Tensor, skip: int) -> Tensor:
        """Pools a batch that is padded on the right."""
        positions = torch.ones_like(mask).cumsum(1) - 1
        remaining = mask.sum(1, keepdim=True) - positions
        return self.pool(hidden, positions, remaining, skip, lambda x, how: x.sum(1) if how == "sum" else x.amax(1))

    def pool(self, hidden: Tensor, positions: Tensor, remaining: Tensor, skip: int | Tensor, reduce: Reduce) -> Tensor:
        """`remaining` counts the tokens from each one to the end of its sequence, and is below 1 on padding."""
        hidden, positions, remaining = hidden.float(), positions[..., None], remaining[..., None]
        pooled = (positions >= skip) & (remaining > 0)
        vectors = []
        for mode in self.modes:
            if mode == "max":
                vectors.append(reduce(hidden.masked_fill(~pooled, torch.finfo(torch.float32).min), "max"))
                continue
            weights = pooled.float()
            if mode == "cls":
                weights = (positions == skip).float()
            elif mode == "lasttoken":
                weights = (remaining == 1).float()
            elif mode == "weightedmean":
                weights = weights * (positions + 1).float()
            total = reduce(weights, "sum").clamp(min=1e-9)
            divisor = total.sqrt() if mode == "mean_sqrt_len_tokens" else total
            vectors.append(reduce(hidden * weights, "sum") / divisor)
        finished: Tensor = self.finish(torch.cat(vectors, dim=-1))
        return finished


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)
