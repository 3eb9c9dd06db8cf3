"""The trial of an operator that is private to torch, and so may change or vanish in any release."""

from collections.abc import Callable
from textwrap import shorten

import torch
from torch import Tensor

from sparkinfer.logs import warn_once


def passes_trial(
    name: str,
    private: Callable[..., Tensor],
    public: Callable[..., Tensor],
    shapes: list[tuple[int, ...]],
    device: torch.device,
    dtype: torch.dtype,
) -> bool:
    """Whether `private` on the device gives what `public` gives on the CPU at float32. If not, logs why.

    Both take random tensors of these shapes, which are the same in every process.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    expected = public(*(x.to(torch.float32, copy=True) for x in inputs))
    tolerance = max(8 * torch.finfo(dtype).eps, 1e-4)
    try:
        outputs = private(*(x.to(device) for x in inputs)).cpu()
    except torch.OutOfMemoryError:
        raise  # Not the operator's fault, and no reason to run slowly for as long as the model is loaded.
    except Exception as error:
        reason = f"it raised {shorten(repr(error), 300)}"  # torch may go on to list every kernel that it has.
    else:
        same_form = (outputs.shape, outputs.dtype) == (expected.shape, dtype)
        if same_form and torch.allclose(outputs.float(), expected, rtol=tolerance, atol=tolerance):
            return True
        reason = "it gave a wrong answer"
    warn_once(
        (name, device, dtype),
        f"Not using {name} of torch {torch.__version__} on {device} at {dtype}, because in a trial {reason}. "
        "Other operators take its place, and may be slower.",
    )
    return False
