"""Draws next tokens as `generate` does."""

import torch
from torch import Tensor

from sparkinfer.backends.packed.decoder.settings import Settings
from sparkinfer.backends.seeded_noise import gumbel_noise


def shortlist_size(settings: Settings, vocabulary: int) -> int:
    """How many of the best tokens `draw` needs."""
    return min(max(settings.top_k or vocabulary, settings.candidates), vocabulary)


def filtered(scores: Tensor, settings: Settings) -> Tensor:
    """From each row's shortlist, best first, to the logits that are sampled from."""
    least = 1 if settings.num_beams == 1 else max(1 + len(settings.eos_token_id), 2)
    ranks = torch.arange(scores.shape[1], device=scores.device)

    def without(dropped: Tensor) -> Tensor:
        return scores.masked_fill(dropped & (ranks >= least), -torch.inf)

    scores = scores / settings.temperature
    if settings.top_k:
        scores = without(ranks >= settings.top_k)
    if settings.top_p < 1:
        from_here_on = scores.softmax(1).flip(1).cumsum(1).flip(1)
        scores = without(from_here_on <= 1 - settings.top_p)
    if settings.min_p:
        chances = scores.softmax(1)
        scores = without(chances < settings.min_p * chances[:, :1])
    if settings.typical_p < 1:
        scores = _typical(scores, settings.typical_p, least)
    return scores.log_softmax(1) if settings.renormalize_logits else scores


def draw(scores: Tensor, ids: Tensor, count: int, keys: Tensor | None) -> tuple[Tensor, Tensor]:
    """The noise and the places of `count` draws from each row, which follow from its key if it has one.

    To take the best scores after adding Gumbel noise is to sample without replacement, across beams as well.
    """
    if keys is None:
        noise = -torch.empty_like(scores).exponential_().clamp_(min=1e-30).log_()
    else:
        noise = gumbel_noise(keys, ids)
    places = (scores + noise).topk(count).indices
    return noise.gather(1, places), places


def _typical(scores: Tensor, mass: float, least: int) -> Tensor:
    """Keeps the tokens whose surprise is nearest to the average, until they have this much of the probability."""
    log_chances = scores.log_softmax(1)
    entropy = -(log_chances * log_chances.exp()).nansum(1, keepdim=True)
    distances = (log_chances + entropy).abs()
    ordered, order = distances.sort()
    last = (log_chances.gather(1, order).exp().cumsum(1) < mass).sum(1, keepdim=True)
    farthest = ordered.gather(1, last.clamp(min=least - 1).clamp(max=scores.shape[1] - 1))
    return scores.masked_fill(distances > farthest, -torch.inf)
