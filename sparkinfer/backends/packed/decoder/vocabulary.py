"""From the last hidden states to a logit for each word."""

import torch
from torch import Tensor

from sparkinfer.backends.packed import blueprint
from sparkinfer.backends.packed.decoder.operations import Operations
from sparkinfer.backends.packed.layers.embeddings import saved_name
from sparkinfer.backends.packed.layers.weights import Weights

_BLOCK = 2048
"""On a CPU, the words in one product. Its output is then still in the core's cache when it is widened."""
RESCORED = 32
_SAMPLED_WORDS = 1024


class Vocabulary:
    """On a CPU the product may be narrower than float32. Each row's best words are then scored again exactly.

    A search takes only such words. The others count only in the softmax's sum, where their errors mostly cancel.
    """

    def __init__(self, described: blueprint.Vocabulary, weights: Weights, operations: Operations) -> None:
        name = saved_name(described.names, weights)
        table, on_cpu = weights.read(name), weights.device.type == "cpu"
        self.size, self._scale, self._operations = len(table), described.scale, operations
        self._bias = None
        if described.bias and described.bias in weights and weights.read(described.bias).any():
            self._bias = weights.read(described.bias).flatten().to(weights.device, torch.float32)
        self._table = table if on_cpu and weights.arithmetic.precision != "float32" else None
        self._dtype = weights.dtype
        self._block = _BLOCK if on_cpu else self.size
        self._mean = self._spread = None
        if weights.quantized:
            sample = table[:: max(self.size // _SAMPLED_WORDS, 1)].float()
            self._mean, self._spread = sample.mean(0), sample.std(0).clamp(min=1e-6)
        self._products = [
            weights.product(
                f"{name}:{start}", self._standardized(weights.read(name)[start : start + self._block]), None
            )
            for start in range(0, self.size, self._block)
        ]

    def __call__(self, hidden: Tensor, logits: Tensor, banned: Tensor | None = None, exact: int = RESCORED) -> None:
        """Fills `logits`, which is float32, from as many of the first rows of `hidden`.

        Those that are `banned` get minus infinity. Of the others, at least the best `exact` are exact.
        """
        if self._scale != 1:
            hidden = hidden * self._scale
        blocks = logits.split(self._block, dim=1)
        if self._table is not None and exact >= self.size:
            for words, block in zip(self._table.split(self._block), blocks, strict=True):
                block.copy_(hidden[: len(logits)].float() @ words.float().T)
        elif self._mean is not None and self._spread is not None:
            scaled, common = hidden * self._spread, (hidden[: len(logits)] * self._mean).sum(1, keepdim=True)
            for product, block in zip(self._products, blocks, strict=True):
                torch.add(product(scaled)[: len(logits)], common, out=block)
        else:
            narrow = hidden.to(self._dtype)
            for product, block in zip(self._products, blocks, strict=True):
                block.copy_(product(narrow)[: len(logits)])
        if self._bias is not None:
            logits += self._bias
        if banned is not None:
            logits.masked_fill_(banned, -torch.inf)
        if self._table is not None and exact < self.size:
            _, ids = self._operations.top_k(logits, exact)
            rescored = self._operations.dot_rows(self._table, ids, hidden[: len(logits)].float())
            if banned is not None:  # Fewer words than `exact` may be left.
                rescored.masked_fill_(banned.gather(1, ids), -torch.inf)
            logits.scatter_(1, ids, rescored if self._bias is None else rescored + self._bias[ids])

    def _standardized(self, words: Tensor) -> Tensor:
        """With each channel at a mean of 0 and a spread of 1, int8 errs about as little as bfloat16."""
        return words if self._mean is None or self._spread is None else (words - self._mean).div_(self._spread)
