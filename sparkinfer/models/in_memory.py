"""Saves a pipeline or a model that exists only in this process, so that it travels as files."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparkinfer.errors import OptionError
from sparkinfer.models.cache import Cache, Entry, key_of
from sparkinfer.models.filesystem import node_folder
from sparkinfer.models.json_files import read_json, update_json
from sparkinfer.models.pipeline_settings import is_pipeline, languages_of


def is_whole(model: Any) -> bool:
    """Whether it holds its own tokenizer."""
    return is_pipeline(model) or _is_from(model, "sentence_transformers", "model2vec", "setfit")


def save(model: Any, cache: Cache) -> Entry:
    if is_pipeline(model):
        return _store(model, _save_pipeline, cache)
    if _is_from(model, "sentence_transformers"):
        return _store(model, _save_sentence_model, cache)
    return _store(model, type(model).save_pretrained if is_whole(model) else _save_network, cache)


def save_tokenizer(tokenizer: Any, cache: Cache) -> Entry:
    return _store(tokenizer, _save_preprocessor, cache)


def _store(thing: Any, save_to: Callable[[Any, Path], None], cache: Cache) -> Entry:
    """Keyed by content, so that a model that is trained further is a new one."""
    from sparkinfer.models.loading import quiet

    with tempfile.TemporaryDirectory(dir=node_folder()) as temporary, quiet():
        folder = Path(temporary)
        save_to(thing, folder)
        digests = {}
        for file in (file for file in folder.rglob("*") if file.is_file()):
            with file.open("rb") as opened:
                digests[str(file.relative_to(folder))] = hashlib.file_digest(opened, "sha256").hexdigest()

        def write(target: Path) -> None:
            shutil.copytree(folder, target, dirs_exist_ok=True)

        return cache.get(key_of(type(thing).__name__, digests), write)


def _is_from(model: Any, *packages: str) -> bool:
    return type(model).__module__.partition(".")[0] in packages


def _save_pipeline(pipeline: Any, folder: Path) -> None:
    from sparkinfer.models.loading import PREPROCESSORS

    steps = ("__call__", "preprocess", "_forward", "postprocess")
    if own := [step for step in steps if not getattr(pipeline, step).__module__.startswith("transformers.")]:
        raise OptionError(
            f"{type(pipeline).__name__} has its own {own[0]}, which would not run. To use its model as it is, "
            "pass pipeline.model with tokenizer=."
        )
    _save_network(pipeline.model, folder)
    for name in reversed(PREPROCESSORS):  # The tokenizer last, since a processor saves it too.
        if hasattr(part := getattr(pipeline, name, None), "save_pretrained"):
            _save_preprocessor(part, folder)
    # On transformers 4, making the pipeline took the prefix out of the model's configuration.
    prefix = getattr(pipeline, "prefix", None)
    if prefix is not None and (languages_of(pipeline.task) or pipeline.task == "summarization"):
        tasks = read_json(folder / "config.json").get("task_specific_params") or {}
        if prefix.strip() or pipeline.task in tasks:
            tasks[pipeline.task] = {**tasks.get(pipeline.task, {}), "prefix": prefix}
            update_json(folder / "config.json", {"task_specific_params": tasks})


def _save_sentence_model(model: Any, folder: Path) -> None:
    model.save(str(folder), create_model_card=False)  # A card's examples may quote the training data.
    _save_tokenizer_attributes(model.tokenizer, folder)
    # Earlier versions of sentence-transformers do not save these.
    if dimensions := getattr(model, "truncate_dim", None):
        update_json(folder / "config_sentence_transformers.json", {"truncate_dim": dimensions})
    if length := vars(model).get("max_length"):
        update_json(folder / "tokenizer_config.json", {"model_max_length": length})


def _save_network(network: Any, folder: Path) -> None:
    from sparkinfer.models.loading import save_network

    if hasattr(network, "peft_config"):
        raise OptionError("This model has an adapter. Pass model.merge_and_unload(), or the adapter's folder.")
    save_network(network, folder)


def _save_preprocessor(preprocessor: Any, folder: Path) -> None:
    preprocessor.save_pretrained(folder)
    _save_tokenizer_attributes(preprocessor, folder)


def _save_tokenizer_attributes(tokenizer: Any, folder: Path) -> None:
    """save_pretrained keeps these only if they were passed on loading, and not if they were set afterwards."""
    if (folder / "tokenizer_config.json").is_file() and hasattr(tokenizer, "truncation_side"):
        names = ("truncation_side", "split_special_tokens")
        update_json(folder / "tokenizer_config.json", {name: getattr(tokenizer, name) for name in names})
