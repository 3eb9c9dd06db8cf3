"""Checks a checkpoint against a task, and writes it as a prepared folder."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sparkinfer.errors import ModelError
from sparkinfer.models import adapters, loading, newer_files, sentence_modules, staging
from sparkinfer.models.chat import render_chat
from sparkinfer.models.json_files import read_json
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import Chat, Medium, ModelSpec
from sparkinfer.models.tokenizer_export import describe_languages, export_tokenizer
from sparkinfer.sequences import Sequences

_DEFAULT_WINDOW = 512
_CLASSIFIERS = {Output.SEQUENCE_LOGITS: "SequenceClassification", Output.TOKEN_LOGITS: "TokenClassification"}
_MEDIA: dict[str, Medium] = {"pixel_values": "image", "input_values": "audio", "input_features": "audio"}
_FINE_TUNED = "Choose a model that was fine-tuned for this task."


def write_prepared(
    name: str, root: Path, output: Output | None, pipeline: str | None, trust: bool, target: Path
) -> None:
    with staging.on_local_disk(root) as root, loading.quiet():
        original = sentence_modules.transformer_folder(root)
        if not (original / "config.json").is_file():
            if (original / adapters.CONFIG_FILE).is_file():
                raise ModelError(f"{name} holds only an adapter. Save its base model into the same folder.")
            raise ModelError(f"{name} has no config.json. Name a folder written by save_pretrained.")
        try:
            saved_config = read_json(original / "config.json")
        except ValueError as error:
            raise ModelError(f"The config.json of {name} is not JSON: {error}. Save the model again.") from error
        with staging.with_settings_applied(name, root) as folder:
            config, network, parts = _load_checked(name, folder, original, saved_config, output, pipeline, trust)
            spec = ModelSpec(output, _settings(config), _DEFAULT_WINDOW, _max_positions(config, network), pipeline)
            if pipeline:
                spec = replace(spec, medium=_MEDIA.get(network.main_input_name, "text"))
            if spec.medium == "text":
                spec = _with_text(spec, name, network, parts[0], root, target)
            if network:
                loading.save_network(network, target)
            for part in filter(None, parts[spec.medium == "text" :]):
                part.save_pretrained(target)
        sentence_modules.copy(root, target)
        spec.write(target)


def _load_checked(
    name: str,
    folder: Path,
    original: Path,
    saved_config: dict[str, Any],
    output: Output | None,
    pipeline: str | None,
    trust: bool,
) -> tuple[Any, Any, list[Any]]:
    """The configuration, the network with any adapter applied, and the preprocessors."""
    purpose, is_newer = pipeline or (output.value if output else "tokenizing"), newer_files.is_newer(saved_config)
    versions = f" {newer_files.advice(saved_config)}" if is_newer else ""
    try:
        config = loading.load_config(folder, trust)
        has_adapter = (original / adapters.CONFIG_FILE).exists()
        if output and not has_adapter:  # An adapter may bring a head of its own.
            _check_architecture(name, config, output)
        network, parts, missing = _load(folder, output, pipeline, trust)
        if network and has_adapter:
            network, supplied = adapters.merge(name, network, original)
            missing = [key for key in missing if key not in supplied]
        if is_newer and parts[0]:
            newer_files.check_tokenizer(name, parts[0], folder, saved_config)
    except ModelError:
        raise
    except Exception as error:
        cause = " ".join(str(error).partition("\nModel type should be")[0].split())
        raise ModelError(f"Cannot load {name} for {purpose}: {cause}{versions}") from error
    if needed := sorted(
        key for key in missing if "pooler." not in key or output not in (Output.VECTOR, Output.OBJECTS)
    ):
        lacking = ", ".join(needed[:4])
        raise ModelError(f"{name} has no trained {purpose} head: {lacking} would be random. {_FINE_TUNED}{versions}")
    return network.config if network else config, network, parts


def _load(folder: Path, output: Output | None, pipeline: str | None, trust: bool) -> tuple[Any, list[Any], list[str]]:
    """The network; its tokenizer, then any other preprocessors; and the weights that the files lack."""
    if pipeline:
        loaded = loading.load_pipeline(pipeline, folder, trust, torch.float32, torch.device("cpu"))
        _, report = type(loaded.model).from_pretrained(folder, output_loading_info=True)
        parts = [getattr(loaded, name, None) for name in loading.PREPROCESSORS]
        return loaded.model, parts, report["missing_keys"]
    network, report = None, {"missing_keys": list[str]()}
    if output is not None:
        # Generators can be too large to hold at float32 here. Their backends widen them on loading.
        dtype = "auto" if output is Output.GENERATED_TOKENS else torch.float32
        network, report = loading.load_network(folder, output, trust, dtype, output_loading_info=True)
    return network, [loading.load_auto_tokenizer(folder, trust)], report["missing_keys"]


def _with_text(spec: ModelSpec, name: str, network: Any, tokenizer: Any, root: Path, target: Path) -> ModelSpec:
    if tokenizer is None or len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ModelError(f"{name} has no tokenizer files. Save the tokenizer into the same folder.")
    declared = sentence_modules.declared_window(root) or tokenizer.model_max_length
    pad_id = next((i for i in (spec.config.get("pad_token_id"), tokenizer.pad_token_id) if i is not None), 0)
    spec = replace(
        spec,
        window=min((n for n in (declared, spec.max_positions) if n and n < 10**7), default=spec.window),
        pad_id=pad_id,
        tokenizer=export_tokenizer(tokenizer, target),
        chat=_chat(spec, tokenizer, root),
    )
    if spec.output is None:
        return replace(spec, pooling=sentence_modules.text_settings(root))
    if spec.output is Output.GENERATED_TOKENS:
        return replace(spec, generation=_generation_settings(network), languages=describe_languages(tokenizer))
    if spec.output is Output.VECTOR:
        spec = replace(spec, pooling=sentence_modules.export(root, target))
    elif spec.output is Output.SEQUENCE_LOGITS:
        spec = replace(spec, pooling=sentence_modules.reranker_settings(root))
    return replace(
        spec,
        labels=[str(network.config.id2label[i]) for i in range(network.config.num_labels)],
        ignores_padding=_ignores_padding(network, tokenizer, pad_id),
    )


def _chat(spec: ModelSpec, tokenizer: Any, root: Path) -> Chat | None:
    chat = sentence_modules.declared_chat(root) if spec.output is Output.VECTOR else None
    if spec.output is Output.GENERATED_TOKENS and getattr(tokenizer, "chat_template", None):
        chat = Chat({"add_generation_prompt": True})
    return chat and render_chat(tokenizer, chat)


def _text_config(config: Any) -> Any:
    """A model that also reads images keeps its language model's settings apart."""
    with suppress(ValueError):  # Raised where there are several.
        return config if config.is_encoder_decoder else config.get_text_config()
    return config


def _settings(config: Any) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    for name in ("vocab_size", "pad_token_id", "eos_token_id"):
        if settings.get(name) is None:
            settings[name] = getattr(_text_config(config), name, None)
    return settings


def _check_architecture(name: str, config: Any, output: Output) -> None:
    """Some heads have the same weights as others, so that a missing weight does not tell them apart."""
    for architecture in config.architectures or []:
        trained_for = re.search("(Sequence|Token)Classification|MultipleChoice|MaskedLM", architecture)
        if (
            trained_for
            and output in (*_CLASSIFIERS, Output.GENERATED_TOKENS)
            and trained_for[0] != _CLASSIFIERS.get(output)
        ):
            raise ModelError(f"{name} is a {architecture}, and has no trained {output.value} head. {_FINE_TUNED}")


def _max_positions(config: Any, network: Any) -> int | None:
    config = _text_config(config)
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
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
