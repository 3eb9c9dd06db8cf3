"""The settings files of a model's folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def read_json(file: Path) -> Any:
    """Empty if there is no such file."""
    return json.loads(file.read_bytes()) if file.is_file() else {}


def update_json(file: Path, changes: Mapping[str, Any]) -> None:
    file.write_text(json.dumps({**read_json(file), **changes}), encoding="utf-8")
