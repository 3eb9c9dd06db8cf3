"""Turns the settings of a transformers pipeline, or of a saved job, into a task's arguments and options."""

import inspect
from collections.abc import Mapping
from typing import Any

from sparkinfer.errors import OptionError
from sparkinfer.options import CommonOptions, Default
from sparkinfer.tasks.catalogue import TaskType

ALL_LABELS = 1 << 30

_RENAMED = {
    "aggregation_strategy": "aggregation",
    "candidate_labels": "labels",
    "src_lang": "source_lang",
    "tgt_lang": "target_lang",
    "max_seq_len": "max_length",
}
# These steer batching, windows and the pipeline's own output format, all of which are ours to decide.
_DROPPED = {
    *("batch_size", "num_workers", "padding", "stride", "doc_stride", "_legacy", "offset_mapping"),
    *("is_split_into_words", "delimiter", "return_type", "return_full_text", "clean_up_tokenization_spaces"),
    *("pad_token_id", "num_return_sequences", "tokenizer"),
}


def carry(task_type: TaskType, settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with the pipeline's settings wherever the caller passed no value."""
    parameters = inspect.signature(task_type).parameters
    if task_type.head == "pipeline":
        own = {name: value for name, value in settings.items() if value is not None}
        return {**given, "parameters": own | dict(given.get("parameters") or {})} if own else dict(given)
    carried: dict[str, Any] = {}
    for name, value in settings.items():
        name = _RENAMED.get(name, name)
        if name == "truncation":
            carried |= {"long_text": "truncate"} if value and value != "do_not_truncate" else {}
        elif name == "top_k" and task_type.head == "sequence":
            carried[name] = ALL_LABELS if value is None else value if value > 1 else None
        elif name == "max_length" and task_type.head == "text":
            carried.setdefault("max_new_tokens", value - 1)
        elif value is None or name in _DROPPED or task_type.head == "tokenizer":
            continue
        elif name in parameters or name in task_type.keywords.__annotations__:
            carried[name] = value
        else:
            raise OptionError(f"The pipeline's setting {name} has no counterpart in {task_type.name}. Leave it out.")
    return _under(carried, given)


def restore(task_type: TaskType, saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, over the options that decided the results of a job that was saved for the same task."""
    if saved.get("task") != task_type.name:
        return dict(given)
    elsewhere = CommonOptions.__annotations__.keys() - {"long_text", "max_length"}
    return _under({name: value for name, value in saved["options"].items() if name not in elsewhere}, given)


def _under(carried: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    return {**given, **carried, **{name: value for name, value in given.items() if not isinstance(value, Default)}}
