"""Converts a prepared model for CTranslate2, and checks the result against the original."""

from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import torch
from ctranslate2.converters import transformers as converters

from sparkinfer import deletion
from sparkinfer.backends.ctranslate2.settings import LOADERS, REFUSAL_FILE
from sparkinfer.models.loading import load_network
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model

_NORMALIZES_FIRST = ("mbart", "pegasus", "m2m_100")
_NORMALIZES_EMBEDDINGS = ("bart", "mbart")


@torch.no_grad()
def convert(model: Model, target: Path) -> None:
    """Leaves in `target` the converted model, or else the reason why there is none."""
    found = set(deletion.names_in(target))
    network = load_network(model.folder, Output.GENERATED_TOKENS, trust_remote_code=False, dtype=torch.float32)
    # Long enough to reach the far buckets of T5's relative positions.
    source = model.tokenizer.encode(["The quick brown fox, 42 times."]).ids.tolist() * 30
    source = source[: min(model.spec.window - 1, 160)]
    if model.spec.is_causal:
        output, logits = source, network(input_ids=torch.tensor([source[:-1]])).logits
    else:
        output = [token % len(network.lm_head.weight) for token in source[:12]]
        logits = network(input_ids=torch.tensor([source]), decoder_input_ids=torch.tensor([output[:-1]])).logits
    expected = logits[0].log_softmax(-1)[range(len(output) - 1), output[1:]]
    try:
        _save(network, target)
    except (KeyError, AttributeError, ValueError, NotImplementedError) as error:
        refusal = f"its converter failed ({type(error).__name__}: {error})"
    else:
        del network
        runtime = ctranslate2.Generator if model.spec.is_causal else ctranslate2.Translator
        texts = [output] if model.spec.is_causal else [source, output]
        converted = runtime(str(target), compute_type="float32", intra_threads=1)
        (scored,) = converted.score_batch(*([list(map(str, ids))] for ids in texts))
        if torch.allclose(torch.tensor(scored.log_probs[: len(expected)]), expected, rtol=1e-3, atol=1e-3):
            return
        refusal = "the converted model's scores differ from the original's"
    deletion.remove(target, set(deletion.names_in(target)) - found)
    (target / REFUSAL_FILE).write_text(refusal, encoding="utf-8")


def _save(network: Any, target: Path) -> None:
    """Uses CTranslate2's weight mapping alone.

    Its whole converter rebuilds the vocabulary from the tokenizer's, fixes the decoder's start token, and
    assumes of Marian a zero start embedding that fine-tuning does not keep.
    """
    config = network.config
    config.normalize_before = config.model_type in _NORMALIZES_FIRST
    config.normalize_embedding = config.model_type in _NORMALIZES_EMBEDDINGS
    spec = getattr(converters, LOADERS[config.model_type])().get_model_spec(network)
    outputs = list(map(str, range(len(network.lm_head.weight))))
    if config.is_encoder_decoder:
        spec.register_source_vocabulary(list(map(str, range(len(network.get_encoder().embed_tokens.weight)))))
        spec.register_target_vocabulary(outputs)
        spec.config.decoder_start_token = None  # Each request brings its own, at the head of its prefix.
    else:
        spec.register_vocabulary(outputs)
    spec.config.bos_token = spec.config.unk_token = "0"
    spec.config.eos_token = str(np.ravel(config.eos_token_id or 0)[0])
    spec.config.layer_norm_epsilon = getattr(config, "layer_norm_epsilon", getattr(config, "rms_norm_eps", 1e-5))
    spec.validate()
    spec.optimize()
    spec.save(str(target))
