"""A SetFit classifier, as its sentence-transformers body with the head as one more dense layer."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from sparkinfer.errors import ModelError
from sparkinfer.models import inert_pickle
from sparkinfer.models.json_files import read_json
from sparkinfer.models.spec import DENSE_FILE, ModelSpec
from sparkinfer.sequences import Array

_HEAD_FILE, _CONFIG_FILE = "model_head.pkl", "config_setfit.json"
_FIX = "Get its vectors with embedding_udf, and apply the head to those."


def is_setfit(root: Path) -> bool:
    return (root / _HEAD_FILE).exists() or (root / _CONFIG_FILE).exists()


def with_head(name: str, body: ModelSpec, root: Path, target: Path) -> ModelSpec:
    """`body` is what was prepared in `target` for embedding. The vectors of the result are the logits."""
    pooling, declared = body.pooling, read_json(root / _CONFIG_FILE)
    assert pooling is not None
    if pooling.default_prompt or pooling.lower_case or pooling.dimensions or pooling.unsupported or body.chat:
        raise ModelError(f"{name} is a SetFit model whose body has a prompt or other settings of its own. {_FIX}")
    weight, bias, classes = _read_head(name, root / _HEAD_FILE)
    steps = [*pooling.steps, *["normalize"] * bool(declared.get("normalize_embeddings"))]
    head = {f"{len(steps)}.weight": weight, f"{len(steps)}.bias": bias}
    layers = load_file(target / DENSE_FILE) | {key: np.ascontiguousarray(v, np.float32) for key, v in head.items()}
    save_file(layers, target / DENSE_FILE)
    for file in (root / _HEAD_FILE, root / _CONFIG_FILE):
        if file.exists():
            shutil.copyfile(file, target / file.name)
    names = declared.get("labels") or []
    is_numbered = classes.dtype.kind in "iu" and set(classes) <= set(range(len(names)))
    return replace(
        body,
        config=body.config | {"problem_type": None},
        labels=[str(names[label] if is_numbered else label) for label in classes],
        pooling=replace(pooling, steps=[*steps, "Identity"]),
        tokenizer=replace(body.tokenizer, pair=None),
    )


def _read_head(name: str, file: Path) -> tuple[Array, Array, Array]:
    """The weights and biases of logits whose softmax is the head's probabilities, and the class of each."""
    try:
        with file.open("rb") as opened:
            head = inert_pickle.load(opened)
        kind, state = head.kind, head.state
        if kind == "LogisticRegression":
            weight, bias, classes = (state[key].state for key in ("coef_", "intercept_", "classes_"))
    except Exception as error:  # A damaged pickle raises nearly anything.
        raise ModelError(f"{name} is a SetFit model whose {_HEAD_FILE} cannot be read. {_FIX}") from error
    if kind != "LogisticRegression":
        raise ModelError(f"{name} is a SetFit model whose head is a {kind}, not a LogisticRegression. {_FIX}")
    if len(classes) == 2:  # scikit-learn keeps one logit.
        signs = np.array([-1.0 if state.get("multi_class") == "multinomial" else 0.0, 1.0])
        return signs[:, None] * weight, signs * bias, classes
    if state.get("multi_class") == "ovr" or state.get("solver") == "liblinear":
        raise ModelError(f"{name} is a SetFit model whose head is one-versus-rest. {_FIX}")
    return weight, bias, classes
