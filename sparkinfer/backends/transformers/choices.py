"""The log-probabilities of given answers, from any network. Each prompt is computed once for all the answers."""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor

Continue = Callable[[Tensor], Tensor]
"""From the tokens that follow each prompt to the logits after the prompt, and after each of those tokens."""


def score_choices(
    network: Any, ids: Tensor, mask: Tensor, start_token: int | None, answers: Sequence[Sequence[int]]
) -> Tensor:
    """`start_token` is that of an encoder-decoder model's decoder. A causal model's prompts are padded on the left."""
    if network.config.is_encoder_decoder:
        logits_after = _after_sources(network, ids, mask, start_token)
    else:
        logits_after = _after_prompts(network, ids, mask)
    scores = []
    for answer in answers:
        tokens = torch.tensor([answer] * len(ids), device=ids.device)
        chances = logits_after(tokens[:, :-1]).float().log_softmax(2)
        scores.append(chances.gather(2, tokens[:, :, None]).sum((1, 2)))
    return torch.stack(scores, dim=1)


def _after_sources(network: Any, ids: Tensor, mask: Tensor, start_token: int | None) -> Continue:
    encoded = network.get_encoder()(input_ids=ids, attention_mask=mask)

    def logits_after(tokens: Tensor) -> Tensor:
        decoded = torch.nn.functional.pad(tokens, (1, 0), value=start_token)
        logits: Tensor = network(encoder_outputs=encoded, attention_mask=mask, decoder_input_ids=decoded).logits
        return logits

    return logits_after


def _after_prompts(network: Any, ids: Tensor, mask: Tensor) -> Continue:
    accepted = inspect.signature(network.forward).parameters

    def run(tokens: Tensor, seen: Tensor, kept: int, **cache: Any) -> Any:
        places = (seen.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {"position_ids": places, "logits_to_keep": kept}
        given = {name: value for name, value in optional.items() if name in accepted}
        return network(input_ids=tokens, attention_mask=seen, use_cache=True, **given, **cache)

    prompts = run(ids, mask, 1)
    first, cache = prompts.logits[:, -1:].clone(), getattr(prompts, "past_key_values", None)
    can_grow = _takes_more_tokens(cache)
    del prompts

    def logits_after(tokens: Tensor) -> Tensor:
        seen, count = torch.cat([mask, torch.ones_like(tokens)], dim=1), tokens.shape[1]
        if can_grow:
            logits = run(tokens, seen, count, past_key_values=deepcopy(cache)).logits
        else:
            logits = run(torch.cat([ids, tokens], dim=1), seen, count).logits
        return torch.cat([first, logits[:, -count:]], dim=1)

    return logits_after


def _takes_more_tokens(cache: object) -> bool:
    """A recurrent state takes one token at a time, and a cache of a fixed size has no room for more."""
    layers = {type(layer).__name__ for layer in getattr(cache, "layers", ())}
    return type(cache) in (tuple, transformers.DynamicCache) and layers <= {"DynamicLayer", "DynamicSlidingWindowLayer"}
