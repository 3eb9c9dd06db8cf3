"""Reads, on transformers 4, a folder that a later transformers saved.

Version 4 passes over a setting whose name it does not know, and then runs another model than the one that was saved.
So each such setting is spelled the old way or refused.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from packaging.version import Version

from sparkinfer.errors import ModelError

_INSTALLED = Version(transformers.__version__)
_ONE_ROTATION = ("gemma", "gemma2", "granite", "llama", "mistral", "olmo2", "qwen2", "qwen3")
"""The families whose rotary positions are known to follow from rope_theta and rope_scaling alone."""
_PROBE = " Déjà vu:  isn't it,\nMr. Müller?"


def is_newer(config: Mapping[str, Any]) -> bool:
    return _INSTALLED.major < 5 and Version(config.get("transformers_version") or "0") > _INSTALLED


def advice(config: Mapping[str, Any]) -> str:
    saved = config["transformers_version"]
    return f"It was saved by transformers {saved}, and {_INSTALLED} is installed. Install transformers {saved}."


def old_config(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    old, kind = dict(config), config.get("model_type")
    if "scale_decoder_outputs" in old:  # T5: version 4 scales exactly when it ties.
        old["tie_word_embeddings"] = old.pop("scale_decoder_outputs")
    elif kind == "mt5":
        old["tie_word_embeddings"] = False
    rotation = dict(old.get("rope_parameters") or {})
    if kind in _ONE_ROTATION and "rope_theta" in rotation and rotation.pop("partial_rotary_factor", 1) == 1:
        del old["rope_parameters"]
        old["rope_theta"] = rotation.pop("rope_theta")
        old["rope_scaling"] = None if rotation.get("rope_type", "default") == "default" else rotation
    elif kind == "modernbert" and rotation and _is_plain_modernbert(old):
        del old["rope_parameters"]
        old["global_rope_theta"] = rotation["full_attention"]["rope_theta"]
        old["local_rope_theta"] = rotation["sliding_attention"]["rope_theta"]
    if unread := next(_unread_settings(old), None):
        raise ModelError(f"{name} sets {unread}, which would be passed over here. {advice(config)}")
    return old


def old_tokenizer_config(config: Mapping[str, Any]) -> dict[str, Any]:
    old = dict(config)
    if isinstance(old.get("extra_special_tokens"), list):
        old["additional_special_tokens"] = old.pop("extra_special_tokens")
    if old.get("tokenizer_class") == "TokenizersBackend":
        old["tokenizer_class"] = "PreTrainedTokenizerFast"
        old.setdefault("model_input_names", ["input_ids", "attention_mask"])
    return old


def check_tokenizer(name: str, tokenizer: Any, folder: Path, config: Mapping[str, Any]) -> None:
    """Version 4's classes rebuild parts of a tokenizer from settings that version 5 does not save."""
    file = folder / "tokenizer.json"
    if not file.is_file() or Version(config["transformers_version"]).major < 5:
        return
    saved = tokenizers.Tokenizer.from_file(str(file))
    saved.no_padding()
    saved.no_truncation()
    with_specials = not hasattr(tokenizer, "src_lang")  # A translator's follow the source language.
    ids = saved.encode(_PROBE, add_special_tokens=with_specials).ids
    if tokenizer.encode(_PROBE, add_special_tokens=with_specials) != ids:
        raise ModelError(f"The tokenizer of {name} would give other tokens here. {advice(config)}")


def _is_plain_modernbert(config: Mapping[str, Any]) -> bool:
    every, layers = config.get("global_attn_every_n_layers", 3), config["layer_types"]
    in_turn = layers == ["sliding_attention" if i % every else "full_attention" for i in range(len(layers))]
    return in_turn and all(rotation["rope_type"] == "default" for rotation in config["rope_parameters"].values())


def _unread_settings(config: Mapping[str, Any]) -> Iterator[str]:
    if config.get("rope_parameters"):
        yield "rope_parameters"
    known_here = config.get("model_type") == "gemma3_text" and Version("4.57") <= _INSTALLED
    if config.get("use_bidirectional_attention") and not known_here:
        yield "use_bidirectional_attention"
    if config.get("is_causal") is False and config.get("model_type") in _ONE_ROTATION and not config.get("auto_map"):
        yield "is_causal"
    for part in config.values():
        if isinstance(part, dict):
            yield from _unread_settings(part)
