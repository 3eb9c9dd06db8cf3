"""Reads the settings that a transformers pipeline was made with."""

import re
from enum import Enum
from typing import Any

from sparkinfer.logs import log
from sparkinfer.options import SAMPLING_SETTINGS

# A pipeline's defaults for these would make its answers random, or cut them. Ours apply unless they were changed.
_OUR_DEFAULTS = ("do_sample", "temperature", "max_new_tokens")
_BOOKKEEPING = ("transformers_version", "pad_token_id")


def is_pipeline(model: Any) -> bool:
    return hasattr(model, "_forward_params")


def pipeline_settings(pipeline: Any) -> dict[str, Any]:
    """By the names of the pipeline's own keywords. Empty for anything but a pipeline."""
    if not is_pipeline(pipeline):
        return {}
    settings = task_settings(pipeline.task)
    # The prefix of a pair of languages is saved with the model, so that another pair can still be asked for.
    if not languages_of(pipeline.task) and getattr(pipeline, "prefix", None):
        settings["prefix"] = pipeline.prefix
    keywords = dict(getattr(pipeline, "_generate_kwargs", {}))
    if config := keywords.pop("generation_config", None) or vars(pipeline).get("generation_config"):
        settings |= _generation_settings(pipeline, config)
    settings |= keywords | pipeline._preprocess_params | pipeline._forward_params | pipeline._postprocess_params
    settings |= settings.pop("tokenizer_params", None) or {}
    if passed := settings.pop("generation_config", None):
        settings = _generation_settings(pipeline, passed) | settings
    return {name: _plain(name, value) for name, value in settings.items()}


def task_settings(task: str) -> dict[str, Any]:
    """What any pipeline for this task does unless it is told otherwise."""
    keeps_spaces = (task or "").startswith(("translation", "summarization", "text2text"))
    return languages_of(task) | ({"clean_up_tokenization_spaces": False} if keeps_spaces else {})


def languages_of(task: str) -> dict[str, Any]:
    """The languages in a task name such as "translation_en_to_fr"."""
    named = re.fullmatch("translation_(.+)_to_(.+)", task or "")
    return {"src_lang": named[1], "tgt_lang": named[2]} if named and named[1] != "XX" else {}


def _generation_settings(pipeline: Any, config: Any) -> dict[str, Any]:
    """Where `config` departs from the model. Some versions mix the user's keywords into it, among their defaults."""
    model = pipeline.model
    for_task = (getattr(model.config, "task_specific_params", None) or {}).get(pipeline.task, {})
    declared = model.generation_config.to_dict() | for_task
    settings = {
        name: value
        for name, value in config.to_dict().items()
        if value is not None and value != declared.get(name) and name[0] != "_" and name not in _BOOKKEEPING
    }
    is_mixed = config is vars(pipeline).get("generation_config")
    defaults = getattr(pipeline, "_default_generation_config", None) if is_mixed else None
    if defaults:
        # A number that the user passed is another object than the default, even where the two are equal.
        left_alone = [name for name in _OUR_DEFAULTS if getattr(defaults, name) is getattr(config, name)]
        settings = {name: value for name, value in settings.items() if name not in left_alone}
        if config.max_new_tokens is None and "max_length" in for_task and pipeline.task == "text-generation":
            settings["max_length"] = config.max_length  # The task's own has overwritten the user's.
    if config.do_sample and SAMPLING_SETTINGS & settings.keys():
        settings |= {"do_sample": True, "temperature": config.temperature}
    elif config.do_sample and defaults and defaults.do_sample:
        log.warning(
            "sparkinfer: This pipeline samples, and transformers has not recorded whether you asked it to. "
            "The UDF is greedy unless its factory is given do_sample=True."
        )
    return settings


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name if name == "return_type" else value.value
    return value
