"""The tasks: by name, by transformers' names for them, and by the architectures that are trained for them."""

import json
from typing import Any

from sparkinfer.errors import ModelError
from sparkinfer.models.adapters import OUTPUT_OF_TASK
from sparkinfer.models.source import Source
from sparkinfer.models.spec import Medium
from sparkinfer.tasks.audio_classification import AudioClassification
from sparkinfer.tasks.base import Task
from sparkinfer.tasks.chunking import Chunking
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.generation import Generation
from sparkinfer.tasks.images import ImageClassification, ImageEmbedding, ImageZeroShot
from sparkinfer.tasks.ner import Ner
from sparkinfer.tasks.pipeline import Pipeline
from sparkinfer.tasks.question_answering import QuestionAnswering
from sparkinfer.tasks.redaction import Redaction
from sparkinfer.tasks.rerank import Rerank
from sparkinfer.tasks.summarization import Summarization
from sparkinfer.tasks.transcription import Transcription
from sparkinfer.tasks.translation import Translation
from sparkinfer.tasks.zero_shot import ZeroShot

TaskType = type[Task[Any]]

BY_PIPELINE: dict[str, TaskType] = {
    "text-classification": Classification,
    "sentiment-analysis": Classification,
    "token-classification": Ner,
    "ner": Ner,
    "zero-shot-classification": ZeroShot,
    "question-answering": QuestionAnswering,
    "translation": Translation,
    "summarization": Summarization,
    "text-generation": Generation,
    "text2text-generation": Generation,
}
_OTHERS: list[TaskType] = [Chunking, Embedding, Pipeline, Redaction, Rerank, Transcription]
BY_NAME = {task.name: task for task in [*BY_PIPELINE.values(), *_OTHERS]}

_BY_MEDIUM: dict[tuple[TaskType, Medium], TaskType] = {
    (Classification, "image"): ImageClassification,
    (ZeroShot, "image"): ImageZeroShot,
    (Embedding, "image"): ImageEmbedding,
    (Classification, "audio"): AudioClassification,
}
"""What stands in for a task on text, under the same name, where the model reads something else."""

_BY_ARCHITECTURE: dict[str, TaskType] = {
    "ImageClassification": Classification,
    "AudioClassification": Classification,
    "SequenceClassification": Classification,
    "TokenClassification": Ner,
    "QuestionAnswering": QuestionAnswering,
    "WhisperForConditionalGeneration": Transcription,
    "ForCTC": Transcription,
    "ConditionalGeneration": Generation,
    "MarianMT": Generation,
    "CausalLM": Generation,
    "LMHeadModel": Generation,
}


def task_on(medium: Medium, task_type: TaskType) -> TaskType:
    if medium == "text" or task_type.reads == "binary" or task_type is Pipeline:
        return task_type
    if (task_type, medium) not in _BY_MEDIUM:
        raise ModelError(f"This model reads {medium} files, and {task_type.name}_udf does not. Use pipeline_udf.")
    return _BY_MEDIUM[task_type, medium]


def task_for(source: Source) -> TaskType:
    if source.adapter and source.base:
        output = OUTPUT_OF_TASK.get(source.adapter.get("task_type", ""))
        tasks: list[TaskType] = [*_BY_ARCHITECTURE.values(), Embedding]
        return next((task for task in tasks if task.output is output), None) or task_for(source.base)
    folder = source.fetch()
    file = folder / "config.json"
    if (folder / "modules.json").is_file() and not file.is_file():
        return Embedding
    if not file.is_file():
        raise ModelError(f"{folder} has no config.json. Name a folder written by save_pretrained.")
    architectures = " ".join(json.loads(file.read_bytes()).get("architectures") or [])
    found = next((task for suffix, task in _BY_ARCHITECTURE.items() if suffix in architectures), Embedding)
    return Embedding if found is Generation and (folder / "modules.json").is_file() else found
