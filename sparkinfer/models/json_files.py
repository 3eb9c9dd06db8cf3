"""The settings files of a model's folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkinfer.errors import ModelError


def read_json(file: Path) -> Any:
    """Empty if there is no such file."""
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise ModelError(f"The {file.name} of {file.parent} is not JSON: {error}. Save the model again.") from error


def update_json(file: Path, changes: Mapping[str, Any]) -> None:
    file.write_text(json.dumps({**read_json(file), **changes}), encoding="utf-8")


def inner_path(path: str, named_by: str) -> str:
    """`path`, which may not lead out of the model's folder."""
    if Path(path).is_absolute() or ".." in Path(path).parts:
        raise ModelError(f"{named_by} names {path!r}, which is outside the model's folder.")
    return path
