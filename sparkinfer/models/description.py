"""Works out a loaded checkpoint's spec."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sparkinfer.models import loading, sentence_modules
from sparkinfer.models.chat import pair_chat, render_chat
from sparkinfer.models.checked_loading import Loaded
from sparkinfer.models.media import with_media
from sparkinfer.models.outputs import Output
from sparkinfer.models.sample_logits import sample_logits
from sparkinfer.models.spec import Chat, Medium, ModelSpec
from sparkinfer.models.tokenizer_export import describe_languages, export_tokenizer
from sparkinfer.sequences import Sequences

_DEFAULT_WINDOW = 512
_NO_LIMIT = 10**7
"""A tokenizer without a limit declares a number above this."""
_MEDIA_IN_TASKS: dict[Medium, str] = {
    "image": "image|object-detection|depth-estimation|mask-generation",
    "audio": "audio|speech",
}
_MEDIA_OF_INPUTS: dict[str, Medium] = {"pixel_values": "image", "input_values": "audio", "input_features": "audio"}


def describe(
    name: str, loaded: Loaded, output: Output | None, pipeline: str | None, root: Path, target: Path
) -> ModelSpec:
    """Also writes to `target` what the spec refers to: a text's tokenizer, and any dense layers."""
    medium = _medium(pipeline, loaded.network) if pipeline else loading.medium_of(loaded.config, output)
    spec = ModelSpec(
        output, _settings(loaded.config), _DEFAULT_WINDOW, None, pipeline, medium, loaded.pipeline_parameters
    )
    if medium != "text":
        return (
            spec if pipeline else _with_text_tower(with_media(name, spec, loaded, root, target), loaded, root, target)
        )
    if loaded.tokenizer is None or loading.is_empty(loaded.tokenizer):
        raise loading.no_tokenizer(name)
    spec = replace(spec, max_positions=_max_positions(loaded.config, loaded.network))
    return _with_head(_with_tokenizer(spec, loaded.tokenizer, root, target), loaded, root, target)


def _medium(task: str, network: Any) -> Medium:
    """The task decides, since a model such as CLIP reads several. Only a model's own pipeline may name none."""
    reads = task.partition("-to-")[0]
    named = (medium for medium, words in _MEDIA_IN_TASKS.items() if re.search(words, reads))
    return next(named, _MEDIA_OF_INPUTS.get(str(network.main_input_name), "text"))


def _with_text_tower(spec: ModelSpec, loaded: Loaded, root: Path, target: Path) -> ModelSpec:
    if loaded.tokenizer is None or loading.is_empty(loaded.tokenizer):
        return spec
    config = loaded.config.text_config
    positions = _max_positions(config, None)
    tower = ModelSpec(Output.VECTOR, _settings(config), _DEFAULT_WINDOW, positions, pooling=spec.pooling)
    tower = _with_tokenizer(tower, loaded.tokenizer, root, target)
    if tower.pads_to_window:  # The configuration's padding token may not be the one that it was trained with.
        tower = replace(tower, pad_id=loaded.tokenizer.pad_token_id)
    return replace(spec, text_tower=tower)


def _with_tokenizer(spec: ModelSpec, tokenizer: Any, root: Path, target: Path) -> ModelSpec:
    declared = sentence_modules.declared_window(root) or tokenizer.model_max_length
    limits = [limit for limit in (declared, spec.max_positions) if limit and limit < _NO_LIMIT]
    pad_ids = [i for i in (spec.config.get("pad_token_id"), tokenizer.pad_token_id) if i is not None]
    return replace(
        spec,
        window=min(limits, default=spec.window),
        pad_id=pad_ids[0] if pad_ids else 0,
        tokenizer=export_tokenizer(tokenizer, target),
        chat=_chat(spec.output, tokenizer, root),
    )


def _with_head(spec: ModelSpec, loaded: Loaded, root: Path, target: Path) -> ModelSpec:
    network, tokenizer = loaded.network, loaded.tokenizer
    if spec.output is None:
        return replace(spec, pooling=sentence_modules.text_settings(root))
    if spec.output is Output.GENERATED_TOKENS:
        return replace(
            spec,
            generation=_generation_settings(network),
            languages=describe_languages(tokenizer),
            sample_logits=sample_logits(network, tokenizer),
        )
    if spec.output is Output.VECTOR:
        spec = replace(spec, pooling=sentence_modules.export(root, target))
    elif spec.output is Output.SEQUENCE_LOGITS:
        spec = replace(spec, pooling=sentence_modules.reranker_settings(root, has_pair_chat=spec.chat is not None))
    return replace(
        spec,
        labels=[str(network.config.id2label[i]) for i in range(network.config.num_labels)],
        ignores_padding=_ignores_padding(network, tokenizer, spec.pad_id),
    )


def _chat(output: Output | None, tokenizer: Any, root: Path) -> Chat | None:
    if output is Output.SEQUENCE_LOGITS:
        return pair_chat(tokenizer, root)
    chat = sentence_modules.declared_chat(root) if output is Output.VECTOR else None
    if output is Output.GENERATED_TOKENS and getattr(tokenizer, "chat_template", None):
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

    def first_output(rows: list[list[int]], width: int) -> Any:
        inputs = Sequences.of(rows).padded(pad_id, width)
        return network(**{name: torch.from_numpy(value) for name, value in inputs.items()})[0][0]

    try:
        alone = first_output([ids], len(ids))
    except Exception:
        # This says nothing about padding: the model may need a GPU. It is batched, as its own library would.
        return True
    try:
        padded = first_output([ids, ids], len(ids) + 5)
    except (ValueError, TypeError, AssertionError, RuntimeError, IndexError) as error:
        if "memory" in str(error):
            raise  # The answer is kept for good, so it may not come from a passing failure.
        return False
    return bool((alone - padded[: len(alone)]).abs().max() <= 3e-5 * alone.abs().max())


def _generation_settings(network: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in network.generation_config.to_diff_dict().items()
        if value is not None and name != "transformers_version" and not name.startswith("_")
    }
