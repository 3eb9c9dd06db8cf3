"""Turns the settings of a transformers pipeline, or of a saved job, into a task's arguments and options."""

import inspect
import reprlib
from collections.abc import Mapping
from typing import Any

from sparkinfer.errors import OptionError
from sparkinfer.models.outputs import Output
from sparkinfer.options import CommonOptions, Default
from sparkinfer.tasks.catalogue import TaskType

ALL_LABELS = 1 << 30

_RENAMED = {
    "aggregation_strategy": "aggregation",
    "candidate_labels": "labels",
    "src_lang": "source_lang",
    "tgt_lang": "target_lang",
    "max_seq_len": "max_length",
    "return_timestamps": "timestamps",
}
# These steer batching, windows and speed, all of which are ours to decide.
_IGNORED = {
    *("batch_size", "num_workers", "padding", "stride", "doc_stride", "pad_token_id", "use_cache"),
    *("cache_implementation", "_legacy", "tokenizer", "prefix_length", "chunk_length_s", "stride_length_s"),
}
# Settings that we have no argument for, with the values that ask for what we do anyway.
_HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "num_return_sequences": (1,),
    "return_type": ("TEXT", "NEW_TEXT"),
    "return_full_text": (False,),
    "is_split_into_words": (False,),
    "align_to_words": (True,),
    "add_special_tokens": (True,),
    "skip_special_tokens": (True,),
    "clean_up_tokenization_spaces": (False,),
    "top_k": (1,),
    "num_beams": (1,),
    "task": ("transcribe",),
    "truncation": (False, "do_not_truncate"),
}


def with_pipeline_settings(
    task_type: TaskType, settings: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """`given`, with the pipeline's settings wherever the caller passed no value."""
    parameters = inspect.signature(task_type).parameters
    if task_type.output is Output.OBJECTS:
        own = {name: value for name, value in settings.items() if value is not None}
        passed = {} if isinstance(given.get("parameters"), Default) else given.get("parameters") or {}
        return {**given, "parameters": own | dict(passed)} if own else dict(given)
    inherited: dict[str, Any] = {}
    # Of a pair of texts, "only_first" cuts another part than we do.
    takes_pairs = task_type.output is Output.SEQUENCE_LOGITS
    truncating = (True, "longest_first") if takes_pairs else (True, "longest_first", "only_first")
    for name, value in settings.items():
        name = _RENAMED.get(name, name)
        if name == "truncation" and value in truncating:
            inherited["long_text"] = "truncate"
        elif name == "top_k" and task_type.output is Output.SEQUENCE_LOGITS:
            top_k = ALL_LABELS if value is None else value
            inherited[name] = top_k if top_k > 1 else None
        elif value is None or name in _IGNORED or task_type.output is None:
            continue
        elif name == "max_length" and task_type.output is Output.GENERATED_TOKENS:
            inherited.setdefault("max_new_tokens", value - 1)
        elif name in parameters or name in task_type.keywords.__annotations__:
            inherited[name] = value
        elif value not in _HARMLESS_VALUES.get(name, ()):
            raise OptionError(
                f"The pipeline's setting {name}={reprlib.repr(value)} has no counterpart in {task_type.name}. "
                "Leave it out."
            )
    return _with_defaults(inherited, given)


def with_saved_options(task_type: TaskType, saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, over the options that decided the results of a job that was saved for the same task."""
    if saved.get("task") != task_type.name or saved["options"].get("task") != given.get("task"):
        return dict(given)
    not_inherited = CommonOptions.__annotations__.keys() - {"long_text", "max_length"}
    return _with_defaults({name: value for name, value in saved["options"].items() if name not in not_inherited}, given)


def _with_defaults(inherited: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    passed = {name: value for name, value in given.items() if not isinstance(value, Default)}
    if len({passed.get("target_lang"), inherited.get("target_lang")} - {None}) == 2:
        # These stand for the old target, and would win over the new one.
        inherited = {name: value for name, value in inherited.items() if name not in ("prefix", "forced_bos_token_id")}
    return {**given, **inherited, **passed}
