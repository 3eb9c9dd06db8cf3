"""The tasks, by name and by the architectures that are trained for them."""

import json
from pathlib import Path
from typing import Any

from sparkinfer.errors import ModelError
from sparkinfer.tasks.base import Task
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.ner import Ner

_BY_ARCHITECTURE: dict[str, type[Task[Any]]] = {
    "SequenceClassification": Classification,
    "TokenClassification": Ner,
}


def task_for(folder: Path) -> type[Task[Any]]:
    file = folder / "config.json"
    config = json.loads(file.read_bytes()) if file.is_file() else {}
    architectures = " ".join(config.get("architectures") or [])
    if "ConditionalGeneration" in architectures or "MarianMT" in architectures:
        raise ModelError("ONNX and TensorRT run encoders here, and this model generates text.")
    return next((task for suffix, task in _BY_ARCHITECTURE.items() if suffix in architectures), Embedding)
