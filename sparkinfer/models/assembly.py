"""One folder for a model whose files come from several places: an adapter, its base, and a tokenizer."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from sparkinfer.errors import ModelError
from sparkinfer.models import adapters, loading, sentence_modules, staging
from sparkinfer.models.filesystem import node_folder
from sparkinfer.models.json_files import read_json
from sparkinfer.models.manifest import MANIFEST, copy_sealed
from sparkinfer.models.outputs import Output
from sparkinfer.models.source import Source

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.spm")
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "*.codes"),
    *("chat_template.*", "additional_chat_templates"),
)
_SENTENCE_FILES = ("modules.json", "sentence_*_config.json", "config_sentence_transformers.json")

_Files = dict[str, Path]


@contextmanager
def assembled(source: Source, trust_remote_code: bool) -> Iterator[Path]:
    """The source's own folder where that holds everything, and otherwise a temporary one of links."""
    with ExitStack() as stack:
        root = stack.enter_context(staging.on_local_disk(source.fetch()))
        if not (source.base or source.tokenizer):
            yield root
            return
        files = _files(root)
        if source.base:
            base = stack.enter_context(staging.on_local_disk(source.base.fetch()))
            files = _needed_of_base(_files(base), files) | files
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=node_folder())))
        if source.tokenizer:
            _write_tokenizer(source.tokenizer, trust_remote_code, folder)
            files = _without(files, (*_TOKENIZER_FILES, *(file.name for file in folder.iterdir())))
        if modules := files.pop("modules.json", None):
            first, *others = read_json(modules)
            (folder / "modules.json").write_text(json.dumps([first | {"path": ""}, *others]), encoding="utf-8")
        for name, file in files.items():
            (folder / name).symlink_to(file.absolute())
        yield folder


def _files(root: Path) -> _Files:
    """With the transformer's at the top, where an early sentence-transformers kept them in a folder."""
    folders = (root, sentence_modules.transformer_folder(root))
    return {path.name: path for folder in folders for path in folder.iterdir()}


def _needed_of_base(base: _Files, adapter: _Files) -> _Files:
    replaced: tuple[str, ...] = ("adapter_*",)
    if _without(adapter, _VOCABULARIES) != adapter:
        replaced += _TOKENIZER_FILES
    output = adapters.OUTPUT_OF_TASK.get(read_json(adapter[adapters.CONFIG_FILE]).get("task_type"), Output.VECTOR)
    if output is not Output.VECTOR and any(name.endswith("_Pooling") for name in base):
        replaced += _SENTENCE_FILES  # The base was an embedder, and the adapter has made it something else.
    return _without(base, replaced)


def _without(files: _Files, patterns: tuple[str, ...]) -> _Files:
    return {name: file for name, file in files.items() if not any(fnmatchcase(name, p) for p in patterns)}


def _write_tokenizer(source: Source, trust_remote_code: bool, target: Path) -> None:
    """Loaded where it lies, since its class may follow from the config.json beside it."""
    root = source.fetch()
    if (root / MANIFEST).exists() and not (root / "config.json").exists():
        copy_sealed(root, target)  # An object that we saved. For a pipeline, it may be an image processor.
        return
    with staging.with_settings_applied(source.name, root) as folder:
        try:
            tokenizer = loading.load_auto_tokenizer(folder, trust_remote_code)
        except Exception as error:
            raise ModelError(f"Cannot load a tokenizer from {source.name}: {loading.cause_of(error)}") from error
        if loading.is_empty(tokenizer):
            raise ModelError(f"{source.name} has no tokenizer files. Name another tokenizer.")
        tokenizer.save_pretrained(target)
