"""Checks a checkpoint against a task, and writes it as a prepared folder."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sparkinfer.errors import ModelError
from sparkinfer.models import loading, sentence_modules
from sparkinfer.models.card import Card, Head, Medium
from sparkinfer.models.filesystem import can_map, node_folder
from sparkinfer.models.tokenizer_export import describe_chat, describe_languages, export_tokenizer
from sparkinfer.sequences import Sequences

_DEFAULT_WINDOW = 512
_PURPOSES: dict[Head, str] = {
    "sequence": "sequence classification",
    "token": "token classification",
    "span": "question answering",
    "embedding": "embedding",
    "text": "text generation",
    "tokenizer": "tokenizing",
}
_CLASSIFIERS: dict[Head, str] = {"sequence": "SequenceClassification", "token": "TokenClassification"}
_MEDIA: dict[str, Medium] = {"pixel_values": "image", "input_values": "audio", "input_features": "audio"}
_FINE_TUNED = "Choose a model that was fine-tuned for this task."


def write_prepared(name: str, root: Path, head: Head, pipeline: str | None, trust: bool, target: Path) -> None:
    purpose = pipeline or _PURPOSES[head]
    with _on_local_disk(root) as root, loading.quiet():
        folder = sentence_modules.transformer_folder(root)
        if not (folder / "config.json").is_file():
            raise ModelError(f"{name} has no config.json. Name a folder written by save_pretrained.")
        try:
            config = loading.load_config(folder, trust)
            _check_architecture(name, config, head)
            network, parts, missing = _load(folder, head, pipeline, trust)
        except ModelError:
            raise
        except Exception as error:
            cause = " ".join(str(error).partition("\nModel type should be")[0].split())
            raise ModelError(f"Cannot load {name} for {purpose}: {cause}") from error
        if needed := sorted(key for key in missing if "pooler." not in key or head not in ("embedding", "pipeline")):
            raise ModelError(
                f"{name} has no trained {purpose} head: {', '.join(needed[:4])} would be random. {_FINE_TUNED}"
            )

        config = network.config if network else config
        card = Card(
            head, json.loads(config.to_json_string(use_diff=False)), _DEFAULT_WINDOW, _max_positions(config, network)
        )
        if pipeline:
            card = replace(card, medium=_MEDIA.get(network.main_input_name, "text"))
        if card.medium == "text":
            card = _with_text(card, name, network, parts[0], root, target)
        if network:
            loading.save_network(network, target)
        for part in filter(None, parts[card.medium == "text" :]):
            part.save_pretrained(target)
        sentence_modules.copy(root, target)
        card.write(target)


def _load(folder: Path, head: Head, pipeline: str | None, trust: bool) -> tuple[Any, list[Any], list[str]]:
    """The network; its tokenizer, then any other preprocessors; and the weights that the files lack."""
    if pipeline:
        loaded = loading.load_pipeline(pipeline, folder, trust, torch.float32, torch.device("cpu"))
        _, report = type(loaded.model).from_pretrained(folder, output_loading_info=True)
        parts = [getattr(loaded, name, None) for name in loading.PREPROCESSORS]
        return loaded.model, parts, report["missing_keys"]
    network, report = None, {"missing_keys": list[str]()}
    if head != "tokenizer":
        # Generators can be too large to hold at float32 here. Their backends widen them on loading.
        dtype = "auto" if head == "text" else torch.float32
        network, report = loading.load_network(folder, head, trust, dtype, output_loading_info=True)
    return network, [loading.load_auto_tokenizer(folder, trust)], report["missing_keys"]


def _with_text(card: Card, name: str, network: Any, tokenizer: Any, root: Path, target: Path) -> Card:
    if tokenizer is None or len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ModelError(f"{name} has no tokenizer files. Save the tokenizer into the same folder.")
    declared = sentence_modules.declared_window(root) or tokenizer.model_max_length
    pad_id = next((i for i in (card.config.get("pad_token_id"), tokenizer.pad_token_id) if i is not None), 0)
    card = replace(
        card,
        window=min((n for n in (declared, card.max_positions) if n and n < 10**7), default=card.window),
        pad_id=pad_id,
        tokenizer=export_tokenizer(tokenizer, target),
    )
    if card.head == "tokenizer":
        return replace(card, pooling=sentence_modules.prompts_only(root))
    if card.head == "text":
        generation = _generation_settings(network)
        return replace(
            card, generation=generation, chat=describe_chat(tokenizer), languages=describe_languages(tokenizer)
        )
    return replace(
        card,
        labels=[str(network.config.id2label[i]) for i in range(network.config.num_labels)],
        ignores_padding=_ignores_padding(network, tokenizer, pad_id),
        pooling=sentence_modules.export(root, target) if card.head == "embedding" else None,
    )


@contextmanager
def _on_local_disk(root: Path) -> Iterator[Path]:
    """transformers maps the weights into memory, which a cloud mount may not allow."""
    if can_map(root):
        yield root
        return
    with tempfile.TemporaryDirectory(dir=node_folder()) as temporary:
        skipped = shutil.ignore_patterns("checkpoint-*", "optimizer.*", ".git")
        yield Path(shutil.copytree(root, Path(temporary, "model"), ignore=skipped, copy_function=shutil.copyfile))


def _check_architecture(name: str, config: Any, head: Head) -> None:
    """Some heads have the same weights as others, so that a missing weight does not tell them apart."""
    for architecture in config.architectures or []:
        trained_for = re.search("(Sequence|Token)Classification|MultipleChoice|MaskedLM", architecture)
        if trained_for and head in (*_CLASSIFIERS, "text") and trained_for[0] != _CLASSIFIERS.get(head):
            raise ModelError(f"{name} is a {architecture}, and has no trained {_PURPOSES[head]} head. {_FINE_TUNED}")


def _max_positions(config: Any, network: Any) -> int | None:
    positions = getattr(config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    # RoBERTa and its kin number their positions from the padding index on.
    if network is None:
        return int(positions - 2 if positions % 64 == 2 else positions)
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return int(positions if padding is None else positions - padding - 1)


@torch.inference_mode()
def _ignores_padding(network: Any, tokenizer: Any, pad_id: int) -> bool:
    """Some models (FNet, ConvBERT, XLNet) answer differently when padded, or refuse a batch (GPT-2)."""
    ids = tokenizer("A short text.")["input_ids"]

    def run(rows: list[list[int]], width: int) -> Any:
        inputs = Sequences.of(rows).padded(pad_id, width)
        return network(**{name: torch.from_numpy(value) for name, value in inputs.items()})[0][0]

    try:
        alone, padded = run([ids], len(ids)), run([ids, ids], len(ids) + 5)
    except (ValueError, TypeError, AssertionError, RuntimeError, IndexError):
        return False
    return bool((alone - padded[: len(alone)]).abs().max() <= 3e-5 * alone.abs().max())


def _generation_settings(network: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in network.generation_config.to_diff_dict().items()
        if value is not None and name != "transformers_version" and not name.startswith("_")
    }
