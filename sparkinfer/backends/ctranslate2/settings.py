"""Which models and generation settings CTranslate2 runs as `generate` does, and how it spells them."""

from collections.abc import Mapping
from typing import Any

from sparkinfer.models.spec import ModelSpec
from sparkinfer.options import SAMPLING_SETTINGS

REFUSAL_FILE = "refused.txt"
"""Stands in a converted folder, in place of the model, when the conversion did not match the original."""

LOADERS = {
    "t5": "T5Loader",
    "mt5": "T5Loader",
    "bart": "BartLoader",
    "marian": "BartLoader",
    "mbart": "BartLoader",
    "pegasus": "BartLoader",
    "m2m_100": "M2M100Loader",
    "gpt2": "GPT2Loader",
    "llama": "LlamaLoader",
    "qwen2": "Qwen2Loader",
}

_HONOURED = {
    *("num_beams", "length_penalty", "early_stopping", "max_new_tokens", "min_new_tokens", "min_length"),
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "renormalize_logits"),
    *("decoder_start_token_id", "bos_token_id", "pad_token_id", "eos_token_id"),
    *("forced_bos_token_id", "forced_eos_token_id"),
}
_WITHOUT_EFFECT = {"use_cache", "cache_implementation", "num_return_sequences", *SAMPLING_SETTINGS}
_PATIENCE = 2.5
"""Without early_stopping, generate goes on until no running beam looks better than the finished ones.
CTranslate2 counts finished beams instead. Waiting for this many times the beam size came closest."""
_NEUTRAL_AT_ONE = {"repetition_penalty", "encoder_repetition_penalty", "num_beam_groups"}


def obstacle(spec: ModelSpec, settings: Mapping[str, Any], precision: str) -> str | None:
    """What CTranslate2 would do differently from `generate`."""
    kind = spec.config["model_type"]
    if kind not in LOADERS or spec.config.get("auto_map"):
        return f"no conversion of the {kind} architecture is known to match"
    if precision == "float16" and LOADERS[kind] == "T5Loader":
        return "T5 overflows float16"
    if settings.keys() & {"choices", "json_schema", "stop"}:
        return "it cannot score choices, follow a schema or end at a stop string"
    for name, value in settings.items():
        neutral = value == 1 if name in _NEUTRAL_AT_ONE else not value
        if not (neutral or name in _HONOURED or name in _WITHOUT_EFFECT):
            return f"{name}={value!r} has no exact counterpart"
    if spec.is_causal:
        return _causal_obstacle(spec, settings)
    if settings.get("decoder_start_token_id") is None or settings.get("eos_token_id") is None:
        return "the model declares no start or end token"
    if settings.get("num_beams", 1) == 1:
        return None
    if settings.get("early_stopping") == "never":
        return "early_stopping='never' has no exact counterpart"
    # It renormalises the scores after banning a token, and generate does not. That favours other beams,
    # unless the token is one that the model never proposes.
    banning = [name for name in ("no_repeat_ngram_size", "suppress_tokens") if settings.get(name)]
    banning += ["a minimum length"] * bool(_min_new_tokens(settings))
    banning += ["bad_words_ids"] * any(ids != [spec.pad_id] for ids in settings.get("bad_words_ids") or [])
    if banning and not settings.get("renormalize_logits"):
        return f"with {banning[0]}, its beam search matches only under renormalize_logits=True"
    return None


def _causal_obstacle(spec: ModelSpec, settings: Mapping[str, Any]) -> str | None:
    rope = spec.config.get("rope_scaling") or spec.config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type", "default")) not in ("default", "llama3"):
        return "this scaling of positions is not known to match"
    if spec.config.get("use_sliding_window") or spec.config.get("quantization_config"):
        return "sliding windows and quantized weights are not known to match"
    if settings.get("eos_token_id") is None or settings.get("num_beams", 1) > 1:
        return "a causal model is known to match only when greedy, and with an end token"
    for name in ("no_repeat_ngram_size", "min_length", "bad_words_ids", "forced_bos_token_id"):
        if settings.get(name):
            return f"{name} counts the prompt in generate, and not here"
    return None


def decoding_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `translate_batch`. Our converted vocabulary names each token by its id."""
    ends = settings["eos_token_id"] if isinstance(settings["eos_token_id"], list) else [settings["eos_token_id"]]
    banned = [ids for ids in settings.get("bad_words_ids") or [] if not (len(ids) == 1 and ids[0] in ends)]
    banned += [[token] for token in settings.get("suppress_tokens") or []]
    forces_end = settings.get("forced_eos_token_id") is not None
    return {
        "beam_size": settings.get("num_beams", 1),
        "length_penalty": settings.get("length_penalty", 1.0),
        "patience": 1.0 if settings.get("early_stopping") else _PATIENCE,
        "no_repeat_ngram_size": settings.get("no_repeat_ngram_size") or 0,
        "suppress_sequences": [list(map(str, ids)) for ids in banned] or None,
        "end_token": ends,
        "return_end_token": True,
        "max_decoding_length": max(settings["max_new_tokens"] - forces_end, 1),
        "min_decoding_length": min(_min_new_tokens(settings), settings["max_new_tokens"] - forces_end),
    }


def _min_new_tokens(settings: Mapping[str, Any]) -> int:
    # min_length counts the decoder's start token.
    return int(settings.get("min_new_tokens") or max((settings.get("min_length") or 0) - 1, 0))
