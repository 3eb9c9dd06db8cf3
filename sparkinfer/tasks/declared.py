"""What a model declares about how it is to be used."""

from collections.abc import Mapping
from typing import Any

from sparkinfer.errors import ModelError
from sparkinfer.models.spec import Pooling

_T5_FAMILY = ("t5", "mt5", "umt5", "longt5")
_T5_PREFIXES = {
    "summarization": "summarize: ",
    "translation_en_to_de": "translate English to German: ",
    "translation_en_to_fr": "translate English to French: ",
    "translation_en_to_ro": "translate English to Romanian: ",
}


def declared_tasks(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings for each task, by transformers' name for it. A prefix of None is one that has been lost.

    A pipeline of transformers 4 takes its prefix out of the model's configuration, so a model that was saved or
    logged from a pipeline lacks it. T5 without a prefix picks a task of its own, usually German.
    """
    tasks = {name: dict(settings) for name, settings in (config.get("task_specific_params") or {}).items()}
    if config["model_type"] not in _T5_FAMILY:
        return tasks
    is_original = tasks.keys() == _T5_PREFIXES.keys() and all(
        tasks[name].get("prefix", prefix) == prefix for name, prefix in _T5_PREFIXES.items()
    )
    for name, settings in tasks.items():
        settings.setdefault("prefix", _T5_PREFIXES[name] if is_original else config.get("prefix"))
    return tasks


def refuse_unsupported(declared: Pooling) -> None:
    if declared.unsupported:
        raise ModelError(
            f"This model's sentence-transformers settings include {', '.join(declared.unsupported)}, which "
            "sparkinfer cannot honour. Run it with sentence-transformers, or save it without that."
        )
