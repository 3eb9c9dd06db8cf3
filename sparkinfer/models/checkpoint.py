"""Checks a checkpoint against a task, and writes it as a prepared folder."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from sparkinfer.errors import ModelError
from sparkinfer.models import sentence_modules
from sparkinfer.models.card import Card, Head, Languages
from sparkinfer.models.loading import load_auto_tokenizer, load_config, load_network, quiet
from sparkinfer.models.source import Source
from sparkinfer.models.tokenizer_export import describe_languages, export_tokenizer
from sparkinfer.sequences import Sequences

_DEFAULT_WINDOW = 512
_HEAD_NAMES: dict[Head, str] = {
    "sequence": "sequence classification",
    "token": "token classification",
    "span": "question answering",
    "embedding": "embedding",
    "text": "text generation",
}
_CLASSIFIERS: dict[Head, str] = {"sequence": "SequenceClassification", "token": "TokenClassification"}


def write_prepared(source: Source, head: Head, trust_remote_code: bool, target: Path) -> None:
    root = source.fetch()
    folder = sentence_modules.transformer_folder(root)
    if not (folder / "config.json").is_file():
        raise ModelError(f"{source.name} has no config.json. Name a folder written by save_pretrained.")
    pooling, declared_window = sentence_modules.export(root, target) if head == "embedding" else (None, None)
    try:
        _check_architecture(source.name, load_config(folder, trust_remote_code), head)
        # Generators can be too large to hold at float32 here. Their backends widen them on loading.
        dtype = "auto" if head == "text" else torch.float32
        network, report = load_network(folder, head, trust_remote_code, dtype, output_loading_info=True)
        tokenizer = load_auto_tokenizer(folder, trust_remote_code)
    except ModelError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\nModel type should be")[0]
        raise ModelError(f"Cannot load {source.name} for {_HEAD_NAMES[head]}: {cause}") from error
    _check_weights(source.name, report["missing_keys"], head)
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ModelError(f"{source.name} has no tokenizer files. Save the tokenizer into the same folder.")

    config = network.config
    positions = _max_positions(network)
    limits = [n for n in (declared_window or tokenizer.model_max_length, positions) if n and n < 10**7]
    pad_id = next(
        (i for i in (getattr(config, "pad_token_id", None), tokenizer.pad_token_id) if i is not None), 0
    )
    with quiet():
        Card(
            head=head,
            config=json.loads(config.to_json_string(use_diff=False)),
            labels=[str(config.id2label[i]) for i in range(config.num_labels)],
            window=min(limits, default=_DEFAULT_WINDOW),
            max_positions=positions,
            pad_id=pad_id,
            ignores_padding=head == "text" or _ignores_padding(network, tokenizer, pad_id),
            tokenizer=export_tokenizer(tokenizer, target),
            generation=_generation_settings(network) if head == "text" else {},
            languages=describe_languages(tokenizer) if head == "text" else Languages(),
            pooling=pooling,
        ).write(target)
        _save_network(network, target)


def _check_architecture(name: str, config: Any, head: Head) -> None:
    """The two classifiers' weights can have the same names, so a missing weight does not tell them apart."""
    for architecture in config.architectures or []:
        trained_for = re.search("(Sequence|Token)Classification|MultipleChoice", architecture)
        if head in _CLASSIFIERS and trained_for and trained_for[0] != _CLASSIFIERS[head]:
            raise ModelError(
                f"{name} is a {architecture}, and has no {_HEAD_NAMES[head]} head. "
                "Choose a model that was fine-tuned for this task."
            )


def _check_weights(name: str, missing: list[str], head: Head) -> None:
    needed = sorted(key for key in missing if not (head == "embedding" and key.startswith("pooler.")))
    if needed:
        raise ModelError(
            f"{name} has no trained {_HEAD_NAMES[head]} head: {', '.join(needed[:4])} would be random. "
            "Choose a model that was fine-tuned for this task."
        )


def _max_positions(network: Any) -> int | None:
    positions = getattr(network.config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    # RoBERTa and its kin number their positions from the padding index on.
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
    settings = network.generation_config.to_diff_dict()
    return {
        name: value
        for name, value in settings.items()
        if value is not None and name != "transformers_version" and not name.startswith("_")
    }


def _save_network(network: Any, target: Path) -> None:
    generation = network.generation_config if network.can_generate() else None
    if generation is not None:
        # save_pretrained refuses settings that many published models have, and that generate accepts.
        network.generation_config = transformers.GenerationConfig()
    network.save_pretrained(target, max_shard_size="1000GB", save_original_format=False)
    if generation is not None:
        generation.to_json_file(target / "generation_config.json")
