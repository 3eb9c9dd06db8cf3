"""Stand-ins, during an export, for the parts of transformers that give no graph or one that TensorRT refuses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import ModelSpec

_MASKS = "transformers.masking_utils"
"""Since transformers 4.53."""
_EXAMPLE_LENGTH = 9


def example_length(spec: ModelSpec) -> int:
    """Before 4.53, a model asks in Python whether its input outgrows its sliding window.

    A trace keeps one answer. The code for a long input is right for a short one too, but not the other way.
    """
    sliding_window = spec.config.get("sliding_window")
    if find_spec(_MASKS) or not sliding_window or sliding_window >= (spec.max_positions or spec.window):
        return _EXAMPLE_LENGTH
    return max(int(sliding_window) + 1, _EXAMPLE_LENGTH)


def loading_options(spec: ModelSpec, dtype: torch.dtype) -> dict[str, Any]:
    """Eager attention gives the plainest graph, and is the only kind that exports at bfloat16.

    But it caps Gemma 2's attention logits, which the default attention may not. At float32 that difference shows.
    """
    if dtype == torch.float32 and spec.config.get("attn_logit_softcapping"):
        return {}
    return {"attn_implementation": "eager"}


@contextmanager
def traceable(spec: ModelSpec) -> Iterator[None]:
    with ExitStack() as stand_ins:
        if find_spec(_MASKS) and hasattr(import_module(_MASKS), "_vmap_for_bhqkv"):  # Until transformers 5.
            stand_ins.enter_context(
                patch.multiple(_MASKS, _vmap_for_bhqkv=_broadcast_mask, TransformGetItemToIndex=nullcontext)
            )
        if spec.output is Output.SEQUENCE_LOGITS and spec.config.get("is_encoder_decoder"):
            stand_ins.enter_context(_SelectLastEndToken())
        yield


def _broadcast_mask(may_attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Evaluates a mask's rule at every position, as transformers does with `vmap`, which cannot be traced."""

    def mask(rows: Tensor, heads: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        allowed = may_attend(rows[:, None, None, None], heads[None, :, None, None], queries[:, None], keys)
        return allowed.expand(rows.shape[0], 1, queries.shape[0], keys.shape[0])

    return mask


class _SelectLastEndToken(TorchFunctionMode):
    """BART's and T5's classifiers take `hidden[is_end_token, :]`, and then the last of each row.

    The size of that selection depends on the data, so it exports as NonZero. This selects only the last.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__getitem__:
            match args:
                case (hidden, (Tensor(dtype=torch.bool, ndim=2) as is_end, slice())) if hidden.ndim == 3:
                    ends_so_far = is_end.long().cumsum(1)
                    is_last = is_end & (ends_so_far == ends_so_far[:, -1:])
                    return hidden.masked_fill(~is_last[..., None], 0).sum(1)
        return func(*args, **(kwargs or {}))
