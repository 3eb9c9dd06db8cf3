"""Compares a loaded decoder with what transformers gave on the driver."""

import numpy as np

from sparkinfer.backends.packed.decoder.network import DecoderNetwork
from sparkinfer.backends.packed.decoder.passes import Passes, Sources, Unread
from sparkinfer.models.spec import SampleLogits

_EXACT, _NARROW = 0.01, 0.75
"""How far a logit may be off, as a part of the logits' spread. Another model's best words are off by 3 or more."""


def agrees(network: DecoderNetwork, sample: SampleLogits, precision: str) -> bool:
    source, decoded = np.array(sample.source, np.int32), np.array(sample.decoded, np.int32)
    cache = network.new_cache(len(source) + len(decoded))
    passes = Passes(network, cache, tokens_a_pass=cache.capacity, most_beams=1)
    source_slots, slots = cache.take(len(source)), cache.take(len(decoded))
    if network.has_encoder:
        passes.encode([Unread(source, source_slots, 0)])
        sources, read = Sources(np.array([1]), source_slots[None], np.array([len(source)])), 0
    else:
        passes.read_prompts([Unread(decoded[:-1], slots[:-1], 0)])
        sources, read = None, len(decoded) - 1
    for place in range(read, len(decoded)):
        logits = passes.step(decoded[[place]], np.array([place + 1]), slots[None, : place + 1], sources)
    errors = np.abs(logits[0].cpu().numpy()[sample.best_ids] - sample.best_logits)
    return bool(errors.max() <= sample.spread * (_EXACT if precision == sample.precision == "float32" else _NARROW))
