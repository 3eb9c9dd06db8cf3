"""Reads what a sentence-transformers folder declares, in its old and new spellings."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from sparkinfer.errors import ModelError
from sparkinfer.models.json_files import inner_path, read_json
from sparkinfer.models.spec import DENSE_FILE, Chat, Pooling

# In the order in which sentence-transformers joins them.
_MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")
_FIRST_MODULE = "sentence_*_config.json"  # "bert" but in the earliest models
_READ = {
    *("max_seq_length", "do_lower_case", "modality_config", "module_output_name", "processing_kwargs"),
    *("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs", "model_args", "model_kwargs"),
    *("transformer_task", "unpad_inputs", "backend"),
}
_LOADING_ONLY = {"dtype", "torch_dtype", "attn_implementation", "device_map", "add_pooling_layer", "trust_remote_code"}
_BATCHING_ONLY = {"padding", "padding_side", "pad_to_multiple_of", "return_tensors"}
_AS_WE_TOKENIZE = {"truncation": (True, "longest_first"), "add_special_tokens": (True,), "restore_suffix": (True,)}
_TOKENIZING = {"max_length", *_BATCHING_ONLY, *_AS_WE_TOKENIZE}


def transformer_folder(root: Path) -> Path:
    return next((folder for _, folder in modules(root)), root)


def export(root: Path, target: Path) -> Pooling:
    """Dense layers are written to `target`."""
    listed = modules(root)
    if not listed:
        config = read_json(root / "config.json")
        causal = any(a.endswith("ForCausalLM") for a in config.get("architectures") or [])
        return Pooling(["lasttoken" if causal and config.get("is_causal", True) else "mean"])
    kinds = [kind for kind, _ in listed]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize", "Dropout"}:
        raise ModelError(
            f"This model's modules are {', '.join(kinds)}. Choose one made of a Transformer and a Pooling, "
            "followed only by Dense and Normalize."
        )
    steps: list[str] = []
    weights: dict[str, torch.Tensor] = {}
    for kind, folder in listed[2:]:
        if kind == "Dense":
            weights |= {name.replace("linear", str(len(steps))): w.float() for name, w in read_weights(folder).items()}
            steps.append(_activation(folder))
        elif kind == "Normalize":
            steps.append("normalize")
    save_file(weights, target / DENSE_FILE)

    pooling = read_json(listed[1][1] / "config.json")
    whole = read_json(root / "config_sentence_transformers.json")
    modes = pooling.get("pooling_mode") or [mode for mode, flag in _MODE_FLAGS.items() if pooling.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not set(modes) <= set(_MODE_FLAGS):
        raise ModelError(f"This model's pooling is {modes}. The supported modes are {', '.join(_MODE_FLAGS)}.")
    return replace(
        text_settings(root),
        modes=modes,
        steps=steps,
        include_prompt=pooling.get("include_prompt", True),
        dimensions=whole.get("truncate_dim"),
        unsupported=list(_unsupported(root, "feature-extraction", "last_hidden_state")),
    )


def text_settings(root: Path) -> Pooling:
    """What is done to a text before it is tokenized."""
    whole = read_json(root / "config_sentence_transformers.json")
    prompts = {name: text or "" for name, text in (whole.get("prompts") or {}).items()}
    default_prompt = prompts.get(whole.get("default_prompt_name"), "")
    return Pooling(
        [], prompts=prompts, default_prompt=default_prompt, lower_case=_first(root).get("do_lower_case", False)
    )


def reranker_settings(root: Path, has_pair_chat: bool) -> Pooling:
    unsupported = [f"the module {kind}" for kind, _ in modules(root)[1:]]
    unsupported += _unsupported(root, "sequence-classification", "logits")
    if declared_chat(root) and not has_pair_chat:
        unsupported.append("a chat template that does not quote the query and then the document, once each")
    return replace(text_settings(root), unsupported=unsupported)


def declared_window(root: Path) -> int | None:
    lengths = (_tokenizing(root).get("max_length"), tokenizer_overrides(root).get("model_max_length"))
    window: int | None = next(filter(None, lengths), None) or _first(root).get("max_seq_length")
    return window


def declared_chat(root: Path) -> Chat | None:
    """How a text becomes a message, for a model that embeds it within its chat template."""
    message = (_first(root).get("modality_config") or {}).get("message")
    if message is None:
        return None
    given = _processing(root).get("chat_template") or {}
    options = {name: value for name, value in given.items() if name not in _TOKENIZING}
    return Chat(options, typed_content=message.get("format") == "structured")


def config_overrides(root: Path) -> dict[str, Any]:
    return _overrides(root, "config_args", "config_kwargs")


def tokenizer_overrides(root: Path) -> dict[str, Any]:
    return _overrides(root, "tokenizer_args", "processor_kwargs")


def copy(root: Path, target: Path) -> None:
    """Copies the declarations, so that the prepared folder is a sentence-transformers folder too."""
    for file in (root / "config_sentence_transformers.json", *transformer_folder(root).glob(_FIRST_MODULE)):
        if file.is_file():
            shutil.copyfile(file, target / file.name)
    if listed := read_json(root / "modules.json"):
        for path in (module["path"] for module in listed[1:]):
            if path and (root / path).is_dir():
                shutil.copytree(root / path, target / path, copy_function=shutil.copyfile, dirs_exist_ok=True)
        listed[0]["path"] = ""
        (target / "modules.json").write_text(json.dumps(listed), encoding="utf-8")


def _first(root: Path) -> dict[str, Any]:
    """The settings of the module that holds the transformer."""
    files = sorted(transformer_folder(root).glob(_FIRST_MODULE), key=lambda file: "_bert_" not in file.name)
    return dict(read_json(files[0])) if files else {}


def _overrides(root: Path, *spellings: str) -> dict[str, Any]:
    given: dict[str, Any] = next(filter(None, map(_first(root).get, spellings)), {})
    return {name: value for name, value in given.items() if name not in _LOADING_ONLY}


def _processing(root: Path) -> dict[str, Any]:
    return _first(root).get("processing_kwargs") or {}


def _tokenizing(root: Path) -> dict[str, Any]:
    """The arguments that the tokenizer is called with."""
    processing = _processing(root)
    chat = {name: value for name, value in (processing.get("chat_template") or {}).items() if name in _TOKENIZING}
    return {**(processing.get("common") or {}), **(processing.get("text") or {}), **chat}


def _unsupported(root: Path, task: str, output: str) -> Iterator[str]:
    first = _first(root)
    yield from (name for name, value in first.items() if name not in _READ and value is not None)
    yield from (f"model_args.{name}" for name in _overrides(root, "model_args", "model_kwargs"))
    if first.get("transformer_task", task) != task:
        yield f"transformer_task={first['transformer_task']!r}"
    modalities = first.get("modality_config") or {}
    call = modalities.get("message") or modalities.get("text")
    if modalities and not (call and (call["method"], call["method_output_name"]) == ("forward", output)):
        yield "modality_config"
    for name, value in _tokenizing(root).items():
        if name not in ("max_length", *_BATCHING_ONLY) and value not in _AS_WE_TOKENIZE.get(name, ()):
            yield f"processing_kwargs.{name}={value!r}"
    for _, folder in modules(root)[2:]:
        config = read_json(folder / "config.json")
        names = ("module_input_name", "module_output_name")
        yield from (
            f"{name} of {folder.name}" for name in names if config.get(name) not in (None, "sentence_embedding")
        )


def modules(root: Path) -> list[tuple[str, Path]]:
    """The kind and the folder of each, in order."""
    listed = []
    for module in read_json(root / "modules.json"):
        folder = root / inner_path(module["path"], "modules.json")
        ours = module["type"].startswith("sentence_transformers.")
        listed.append((module["type"].rpartition(".")[2] if ours else module["type"], folder))
    return listed


def _activation(folder: Path) -> str:
    config = read_json(folder / "config.json")
    name: str = config.get("activation_function", "Tanh").rpartition(".")[2]
    if name not in _ACTIVATIONS or config.get("use_residual"):
        raise ModelError(
            f"The dense layer {folder.name} is not supported: it must be a linear layer followed by one of "
            f"{', '.join(_ACTIVATIONS)}."
        )
    return name


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    if (folder / "model.safetensors").is_file():
        return load_file(folder / "model.safetensors")
    return dict(torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True))
