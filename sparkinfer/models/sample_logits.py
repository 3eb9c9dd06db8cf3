"""What transformers makes of a short sample, noted on the driver so that a worker can check its own arithmetic."""

from typing import Any

import torch

from sparkinfer.models.spec import SampleLogits

_TEXT = "The council in Lisbon had promised an answer by March."
_DECODED, _BEST = 3, 16


@torch.inference_mode()
def sample_logits(network: Any, tokenizer: Any) -> SampleLogits | None:
    """None for a model that cannot run here as it is stored."""
    ids = tokenizer(_TEXT)["input_ids"][:16]
    try:
        if network.config.is_encoder_decoder:
            decoded = [token % len(network.get_output_embeddings().weight) for token in ids[:_DECODED]]
            source, inputs = ids, {"decoder_input_ids": torch.tensor([decoded])}
        else:
            source, decoded, inputs = [], ids, {}
        logits = network(input_ids=torch.tensor([ids]), **inputs).logits[0, -1].float()
    except Exception:
        return None
    return best_of(logits, source, decoded, network.dtype)


def best_of(logits: torch.Tensor, source: list[int], decoded: list[int], dtype: torch.dtype) -> SampleLogits | None:
    if not logits.isfinite().all():
        return None
    values, best = logits.topk(min(_BEST, len(logits)))
    precision = str(dtype).removeprefix("torch.")
    return SampleLogits(source, decoded, best.tolist(), values.tolist(), float(logits.std()), precision)
