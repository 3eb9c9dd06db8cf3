"""Saves a pipeline or a model that exists only in this process, so that it travels as files."""

import hashlib
import re
import shutil
import tempfile
from enum import Enum
from pathlib import Path
from typing import Any

from sparkinfer.errors import OptionError
from sparkinfer.models.cache import Cache, Entry, key_of
from sparkinfer.models.filesystem import node_folder
from sparkinfer.options import GenerationSettings


def save(model: Any, tokenizer: Any, cache: Cache) -> Entry:
    """Keyed by content, so that a model that is trained further is a new one."""
    from sparkinfer.models.loading import PREPROCESSORS, quiet, save_network

    with tempfile.TemporaryDirectory(dir=node_folder()) as temporary, quiet():
        folder = Path(temporary)
        if type(model).__module__.startswith("sentence_transformers"):
            model.save(temporary, create_model_card=False)  # A card's examples may quote the training data.
        else:
            is_pipeline = hasattr(model, "_forward_params")
            parts = [getattr(model, name, None) for name in PREPROCESSORS] if is_pipeline else [tokenizer]
            network = model.model if is_pipeline else model
            if hasattr(network, "peft_config"):
                raise OptionError("This model has an adapter. Pass model.merge_and_unload() instead.")
            if not any(hasattr(part, "save_pretrained") for part in parts):
                raise OptionError("A model in memory needs its tokenizer. Pass tokenizer=, or a whole pipeline.")
            save_network(network, folder)
            for part in parts:
                if hasattr(part, "save_pretrained"):
                    part.save_pretrained(folder)  # type: ignore[union-attr]
        digests = {}
        for file in (file for file in folder.rglob("*") if file.is_file()):
            with file.open("rb") as opened:
                digests[str(file.relative_to(folder))] = hashlib.file_digest(opened, "sha256").hexdigest()

        def write(target: Path) -> None:
            shutil.copytree(folder, target, dirs_exist_ok=True)

        return cache.get(key_of(type(model).__name__, digests), write)


def pipeline_settings(pipeline: Any) -> dict[str, Any]:
    """The keywords that a pipeline was made with. Empty for anything else."""
    if not hasattr(pipeline, "_forward_params"):
        return {}
    settings = languages_of(pipeline.task)
    # Where a pipeline keeps its generation keywords differs between versions. Some mix them into a
    # configuration, among defaults of their own that we do not want.
    keywords = dict(getattr(pipeline, "_generate_kwargs", {}))
    if own := keywords.pop("generation_config", None) or vars(pipeline).get("generation_config"):
        others = [
            c for c in (getattr(pipeline, "_default_generation_config", None), pipeline.model.generation_config) if c
        ]
        for name in GenerationSettings.__annotations__:
            if all(getattr(own, name, None) != getattr(other, name, None) for other in others):
                settings[name] = getattr(own, name)
    settings |= keywords | pipeline._preprocess_params | pipeline._forward_params | pipeline._postprocess_params
    settings |= settings.pop("tokenizer_params", None) or {}
    return {name: value.value if isinstance(value, Enum) else value for name, value in settings.items()}


def languages_of(task: str) -> dict[str, Any]:
    """The languages in a task name such as "translation_en_to_fr"."""
    named = re.fullmatch("translation_(.+)_to_(.+)", task or "")
    return {"src_lang": named[1], "tgt_lang": named[2]} if named and named[1] != "XX" else {}
