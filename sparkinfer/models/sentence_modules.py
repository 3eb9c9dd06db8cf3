"""Reads what a sentence-transformers folder declares, in its old and new spellings."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from sparkinfer.errors import ModelError
from sparkinfer.models.card import DENSE_FILE, Pooling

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


def transformer_folder(root: Path) -> Path:
    modules = _modules(root)
    return modules[0][1] if modules else root


def export(root: Path, target: Path) -> Pooling:
    """Dense layers are written to `target`."""
    modules = _modules(root)
    if not modules:
        causal = any(a.endswith("ForCausalLM") for a in _json(root / "config.json").get("architectures") or [])
        return Pooling(["lasttoken" if causal else "mean"])
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize", "Dropout"}:
        raise ModelError(
            f"This model's modules are {', '.join(kinds)}. Choose one made of a Transformer and a Pooling, "
            "followed only by Dense and Normalize."
        )
    steps: list[str] = []
    weights: dict[str, torch.Tensor] = {}
    for kind, folder in modules[2:]:
        if kind == "Dense":
            weights |= {name.replace("linear", str(len(steps))): w.float() for name, w in _weights(folder).items()}
            steps.append(_activation(folder))
        elif kind == "Normalize":
            steps.append("normalize")
    save_file(weights, target / DENSE_FILE)

    transformer = _json(modules[0][1] / "sentence_bert_config.json")
    pooling = _json(modules[1][1] / "config.json")
    whole = _json(root / "config_sentence_transformers.json")
    modes = pooling.get("pooling_mode") or [mode for mode, flag in _MODE_FLAGS.items() if pooling.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not set(modes) <= set(_MODE_FLAGS):
        raise ModelError(f"This model's pooling is {modes}. The supported modes are {', '.join(_MODE_FLAGS)}.")
    return replace(
        prompts_only(root),
        modes=modes,
        steps=steps,
        include_prompt=pooling.get("include_prompt", True),
        lower_case=transformer.get("do_lower_case", False),
        dimensions=whole.get("truncate_dim"),
    )


def prompts_only(root: Path) -> Pooling:
    whole = _json(root / "config_sentence_transformers.json")
    prompts = whole.get("prompts") or {}
    return Pooling([], prompts=prompts, default_prompt=prompts.get(whole.get("default_prompt_name"), ""))


def declared_window(root: Path) -> int | None:
    window: int | None = _json(transformer_folder(root) / "sentence_bert_config.json").get("max_seq_length")
    return window


def copy(root: Path, target: Path) -> None:
    """Copies the declarations, so that the prepared folder is a sentence-transformers folder too."""
    for file in (root / "config_sentence_transformers.json", transformer_folder(root) / "sentence_bert_config.json"):
        if file.is_file():
            shutil.copyfile(file, target / file.name)
    if modules := _json(root / "modules.json"):
        for path in (module["path"] for module in modules[1:]):
            if path and (root / path).is_dir():
                shutil.copytree(root / path, target / path, copy_function=shutil.copyfile, dirs_exist_ok=True)
        modules[0]["path"] = ""
        (target / "modules.json").write_text(json.dumps(modules), encoding="utf-8")


def _modules(root: Path) -> list[tuple[str, Path]]:
    modules = []
    for module in _json(root / "modules.json"):
        if Path(module["path"]).is_absolute() or ".." in Path(module["path"]).parts:
            raise ModelError(f"modules.json names {module['path']!r}, which is outside the model's folder.")
        ours = module["type"].startswith("sentence_transformers.")
        modules.append((module["type"].rpartition(".")[2] if ours else module["type"], root / module["path"]))
    return modules


def _activation(folder: Path) -> str:
    config = _json(folder / "config.json")
    name: str = config.get("activation_function", "Tanh").rpartition(".")[2]
    if name not in _ACTIVATIONS or config.get("use_residual"):
        raise ModelError(
            f"The dense layer {folder.name} is not supported: it must be a linear layer followed by one of "
            f"{', '.join(_ACTIVATIONS)}."
        )
    return name


def _weights(folder: Path) -> dict[str, torch.Tensor]:
    if (folder / "model.safetensors").is_file():
        return load_file(folder / "model.safetensors")
    return dict(torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True))


def _json(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.is_file() else {}
