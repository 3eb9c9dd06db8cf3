"""Loads a checkpoint on the driver, and refuses one that was not trained for the task."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sparkinfer.errors import ModelError
from sparkinfer.images import require_pillow
from sparkinfer.models import adapters, loading, newer_files, sentence_modules, token_scoring
from sparkinfer.models.json_files import read_json
from sparkinfer.models.outputs import Output

_CLASSIFIERS = {Output.SEQUENCE_LOGITS: "SequenceClassification", Output.TOKEN_LOGITS: "TokenClassification"}
_FINE_TUNED = "Choose a model that was fine-tuned for this task."
_SPARE_TOKENS = 8
_ONLY_FOR_TRAINING = ("masked_spec_embed", "mask_token")
"""What stands in for the part of a sound or of an image that is hidden in training."""


@dataclass
class Loaded:
    config: Any
    network: Any
    """None where only the tokenizer is wanted."""
    tokenizer: Any
    other_preprocessors: list[Any] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """The weights that the files lack."""
    pipeline_parameters: list[str] | None = None


def load_checked(
    name: str, root: Path, folder: Path, output: Output | None, pipeline: str | None, trust: bool
) -> Loaded:
    """`root` has the model's files as they were saved, and `folder` has them as transformers is to see them."""
    purpose = pipeline or (output.value if output else "tokenizing")
    saved_config = read_json(sentence_modules.transformer_folder(root) / "config.json")
    is_newer = newer_files.is_newer(saved_config)
    versions = f" {newer_files.advice(saved_config)}" if is_newer else ""
    try:
        loaded = _load(name, root, folder, output, pipeline, trust)
        if is_newer and loaded.tokenizer:
            newer_files.check_tokenizer(name, loaded.tokenizer, folder, saved_config)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"Cannot load {name} for {purpose}: {loading.cause_of(error)}{versions}") from error
    if untrained := sorted(key for key in loaded.missing if _needs_training(loaded.network, key, output)):
        lacking = ", ".join(untrained[:4])
        raise ModelError(f"{name} has no trained {purpose} head: {lacking} would be random. {_FINE_TUNED}{versions}")
    return loaded


def check_vocabulary(name: str, tokenizer_name: str, loaded: Loaded) -> None:
    """Another model's tokenizer would give answers that look sound. A table is often rounded up by a few rows."""
    rows = getattr(loaded.config, "vocab_size", None)
    if loaded.network is None or not (rows and loaded.tokenizer):
        return
    if loaded.tokenizer.vocab_size > rows + _SPARE_TOKENS or len(loaded.tokenizer) < 0.97 * rows - _SPARE_TOKENS:
        raise ModelError(
            f"The tokenizer of {tokenizer_name} has {len(loaded.tokenizer):,} tokens, and {name} was trained with "
            f"{rows:,}. Pass tokenizer= with the model that it was trained from."
        )


def _load(name: str, root: Path, folder: Path, output: Output | None, pipeline: str | None, trust: bool) -> Loaded:
    config = loading.load_config(folder, trust)
    if output is None:
        return Loaded(config, None, _load_tokenizer(name, folder, trust))
    original, adapter, overrides = sentence_modules.transformer_folder(root), None, dict[str, Any]()
    if (original / adapters.CONFIG_FILE).exists():
        adapter = adapters.Adapter(name, original)
        overrides["ignore_mismatched_sizes"] = True  # It may bring a head or a vocabulary of its own.
        if adapter.label_count not in (None, config.num_labels):
            config.num_labels = adapter.label_count
            overrides["config"] = config

    scored_tokens = None
    if pipeline:
        loaded = _load_pipeline(pipeline, folder, trust, overrides)
    else:
        medium = loading.medium_of(config, output)
        tokenizer, others = _load_preprocessors(name, folder, config, output, trust)
        if medium == "text" and output is Output.SEQUENCE_LOGITS and not (adapter and adapter.label_count):
            scored_tokens = token_scoring.scored_tokens(root, config, tokenizer)
        if adapter:
            adapter.check_task(output)
        else:
            _check_architecture(name, config, output)
        # Generators can be too large to hold at float32 here. Their backends widen them on loading.
        dtype = "auto" if output is Output.GENERATED_TOKENS else torch.float32
        loaded_as = Output.GENERATED_TOKENS if scored_tokens else output
        network, missing = _with_missing(partial(loading.load_network, folder, loaded_as, trust, dtype, **overrides))
        loaded = Loaded(network.config, network, tokenizer, others, missing)

    if adapter:
        loaded.network = adapter.merge_into(loaded.network)
        loaded.missing = [key for key in loaded.missing if key not in adapter.shapes]
    if scored_tokens and not loaded.missing:
        loaded.network = token_scoring.as_classifier(name, root, loaded.network, loaded.tokenizer, scored_tokens)
    loaded.config = loaded.network.config
    return loaded


def _load_preprocessors(name: str, folder: Path, config: Any, output: Output, trust: bool) -> tuple[Any, list[Any]]:
    """The tokenizer, and the processor of images or sound, as far as the model has them."""
    medium = loading.medium_of(config, output)
    if medium == "text":
        return _load_tokenizer(name, folder, trust), []
    if medium == "image":
        require_pillow()
    elif output is Output.VECTOR:
        raise ModelError(f"{name} reads audio, which embedding_udf does not take. Run it with pipeline_udf.")
    if not any(folder.glob("*processor_config.json")):
        raise ModelError(
            f"{name} reads {medium} files, and has no preprocessor_config.json. Save its processor in the same "
            "folder, or pass that object as tokenizer=."
        )
    has_tokenizer = loading.has_two_towers(config) and any(folder.glob("tokenizer*"))
    tokenizer = _load_tokenizer(name, folder, trust) if has_tokenizer else None
    return tokenizer, [loading.load_preprocessor(folder, medium, trust)]


def _load_tokenizer(name: str, folder: Path, trust: bool) -> Any:
    try:
        return loading.load_auto_tokenizer(folder, trust)
    except Exception as error:
        if any(folder.glob("tokenizer*")):
            raise
        if (folder / "preprocessor_config.json").exists():
            raise ModelError(
                f"{name} reads images or audio, and has no tokenizer. Run it with classification_udf or pipeline_udf."
            ) from error
        raise loading.no_tokenizer(name) from error


def _load_pipeline(task: str, folder: Path, trust: bool, overrides: dict[str, Any]) -> Loaded:
    sizes = {name: value for name, value in overrides.items() if name != "config"}
    whole = loading.load_pipeline(task, folder, trust, torch.float32, torch.device("cpu"), **sizes)
    network_class, trusted = type(whole.model), {"trust_remote_code": True} if trust else {}
    tokenizer, *others = (getattr(whole, name, None) for name in loading.PREPROCESSORS)
    network, missing = _with_missing(partial(network_class.from_pretrained, folder, **trusted, **overrides))
    network = network.float() if overrides else whole.model
    return Loaded(network.config, network, tokenizer, others, missing, _parameters_of(whole))


def _parameters_of(pipeline: Any) -> list[str] | None:
    """None if it takes any keyword."""
    checked, own = (inspect.signature(method).parameters for method in (pipeline._sanitize_parameters, pipeline))
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in checked.values()):
        return None
    return [*checked, *(name for name, parameter in own.items() if parameter.default is not parameter.empty)]


def _with_missing(load: Callable[..., Any]) -> tuple[Any, list[str]]:
    """The network, and the weights that it did not find in the files."""
    result = load(output_loading_info=True)
    if isinstance(result, tuple):
        network, report = result
        return network, [*report["missing_keys"], *_mismatched(network, report)]
    # A model's own from_pretrained may give no report. What it did not find is drawn anew on each load.
    again = load().state_dict()
    return result.eval(), [name for name, weight in result.state_dict().items() if not weight.equal(again[name])]


def _mismatched(network: Any, report: Mapping[str, Any]) -> Iterator[str]:
    """Some versions of transformers give a name with its two shapes, and as the file spells it."""
    for mismatch in report.get("mismatched_keys", ()):
        name = mismatch if isinstance(mismatch, str) else mismatch[0]
        yield name if name in network.state_dict() else f"{network.base_model_prefix}.{name}"


def _needs_training(network: Any, key: str, output: Output | None) -> bool:
    """False for a weight that inference does not read, or that loading computes."""
    path, _, name = key.rpartition(".")
    if name in _ONLY_FOR_TRAINING or ("pooler." in key and output is not Output.SEQUENCE_LOGITS):
        return False
    module = dict(network.named_modules(remove_duplicate=False)).get(path)
    if module is None:
        return True
    is_computed = name in dict(module.named_buffers(recurse=False)) and not name.startswith("running_")
    return not (is_computed or "Sinusoidal" in type(module).__name__)


def _check_architecture(name: str, config: Any, output: Output) -> None:
    """Some heads have the same weights as others, so that a missing weight does not tell them apart."""
    if output not in (*_CLASSIFIERS, Output.GENERATED_TOKENS):
        return
    for architecture in config.architectures or []:
        trained_for = re.search("(Sequence|Token)Classification|MultipleChoice|MaskedLM", architecture)
        if trained_for and trained_for[0] != _CLASSIFIERS.get(output):
            raise ModelError(f"{name} is a {architecture}, and has no trained {output.value} head. {_FINE_TUNED}")
