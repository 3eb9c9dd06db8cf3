"""A model's folder as transformers is to see it. The user's own files are never changed."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparkinfer.models import adapters, newer_files, sentence_modules
from sparkinfer.models.filesystem import can_map, node_folder
from sparkinfer.models.json_files import read_json


@contextmanager
def on_local_disk(root: Path) -> Iterator[Path]:
    """transformers maps the weights into memory, which a cloud mount may not allow."""
    if can_map(root):
        yield root
        return
    with tempfile.TemporaryDirectory(dir=node_folder()) as temporary:
        skipped = shutil.ignore_patterns("checkpoint-*", "optimizer.*", ".git")
        yield Path(shutil.copytree(root, Path(temporary, "model"), ignore=skipped, copy_function=shutil.copyfile))


@contextmanager
def with_settings_applied(name: str, root: Path) -> Iterator[Path]:
    """The transformer's folder without its adapter, and with the settings that transformers would not find in it.

    Those are what sentence-transformers overrides, and what a later transformers spells otherwise.
    """
    folder = sentence_modules.transformer_folder(root)
    saved = {file: read_json(folder / file) for file in ("config.json", "tokenizer_config.json")}
    config = saved["config.json"] | sentence_modules.config_overrides(root)
    tokenizer = saved["tokenizer_config.json"] | sentence_modules.tokenizer_overrides(root)
    if newer_files.is_newer(config):
        config, tokenizer = newer_files.old_config(name, config), newer_files.old_tokenizer_config(tokenizer)
    changed = {file: new for (file, old), new in zip(saved.items(), (config, tokenizer), strict=True) if new != old}
    if not changed and not (folder / adapters.CONFIG_FILE).exists():
        yield folder
        return
    with tempfile.TemporaryDirectory(dir=node_folder()) as temporary:
        for path in folder.iterdir():
            if path.name not in (*changed, adapters.CONFIG_FILE):
                Path(temporary, path.name).symlink_to(path.absolute())
        for file, settings in changed.items():
            Path(temporary, file).write_text(json.dumps(settings), encoding="utf-8")
        yield Path(temporary)
