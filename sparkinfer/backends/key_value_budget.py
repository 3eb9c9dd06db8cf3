"""The memory that a task may spend on keys and values, whichever backend generates."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from sparkinfer.backends.base import BatchLimits, Placement
from sparkinfer.backends.sharing import usable_cores, usable_memory
from sparkinfer.models.spec import ModelSpec


class KeyValueBudget(NamedTuple):
    """In bytes."""

    usual: int
    most: int
    """For an input that needs more than `usual` by itself."""

    @classmethod
    def of(cls, placement: Placement) -> "KeyValueBudget":
        """Asked once the weights are loaded."""
        if placement.gpu is not None and torch.cuda.is_available():
            share = int(torch.cuda.mem_get_info(placement.gpu)[0] * placement.share)
            return cls(share // 2, share * 3 // 4)
        # Most of a node's memory is the JVM's.
        share = usable_memory() * min(placement.threads, usable_cores()) // usable_cores()
        return cls(share // 6, share * 3 // 4)

    def batch_limits(
        self, spec: ModelSpec, settings: Mapping[str, Any], item_size: int, at_most: BatchLimits
    ) -> BatchLimits:
        """For a runtime that gives each beam a copy: half for the inputs, and half for the longest outputs."""
        token = settings.get("num_beams", 1) * _values_a_token(spec.config) * item_size
        tokens = self.usual // 2 // token
        rows = tokens // settings["max_new_tokens"]
        return BatchLimits(max(min(tokens, at_most.tokens or tokens), 1), max(min(rows, at_most.rows or rows), 1))


def _values_a_token(config: Mapping[str, Any]) -> int:
    """In the keys and values of all the decoder's layers."""
    config = config.get("text_config") or config.get("decoder") or config

    def first(*names: str) -> int:
        return next((config[name] for name in names if isinstance(config.get(name), int)), 0)

    layers = first("num_decoder_layers", "decoder_layers", "num_hidden_layers", "n_layer", "num_layers") or 24
    width = first("hidden_size", "d_model", "n_embd") or 1024
    heads = first("num_attention_heads", "num_heads", "decoder_attention_heads", "n_head") or 1
    return 2 * layers * (first("num_key_value_heads") or heads) * (first("head_dim", "d_kv") or width // heads)
