"""Where a model comes from, pinned to one version of its files."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sparkinfer.errors import ModelError, OptionError
from sparkinfer.models.cache import Cache

ModelName = str | os.PathLike[str]

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.jinja", "*.py"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "checkpoint-*/*"]


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None
    identity: object
    """JSON that changes whenever the files do."""
    fetch: Callable[[], Path]
    """Gives a local folder with the files. Called only when the model is not yet prepared."""


def resolve(model: ModelName, revision: str | None, token: str | bool | None, cache: Cache) -> Source:
    if not isinstance(model, str | os.PathLike):
        raise OptionError(f"model must be a Hub name or a folder, not a {type(model).__name__}.")
    path = Path(model).expanduser()
    if str(model) and path.is_dir():
        if revision is not None:
            raise OptionError(f"revision applies to Hub models, and {model} is a folder. Leave it out.")
        return _folder(path.resolve())
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise ModelError(
            f"{str(model)!r} is neither a folder on the driver nor a Hub name such as 'org/model'."
        )
    return _hub(model, revision, token, cache)


def _folder(folder: Path) -> Source:
    files = sorted(f for pattern in ("*", "[0-9]_*/*") for f in folder.glob(pattern) if f.is_file())
    stamps = [(str(f), (stat := f.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for f in files]
    return Source(str(folder), None, stamps, lambda: folder)


def _hub(name: str, revision: str | None, token: str | bool | None, cache: Cache) -> Source:
    from huggingface_hub import hf_hub_download, snapshot_download

    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        commit = revision
    else:
        with _hub_errors(name):
            config = hf_hub_download(
                name, "config.json", revision=revision, token=token, cache_dir=cache.downloads
            )
        commit = Path(config).parent.name

    def download(*weights: str) -> Path:
        with _hub_errors(name):
            folder = snapshot_download(
                name,
                revision=commit,
                token=token,
                cache_dir=cache.downloads,
                allow_patterns=[*_SMALL_FILES, *weights],
                ignore_patterns=_OTHER_FORMATS,
            )
        return Path(folder)

    def fetch() -> Path:
        folder = download(
            "model.safetensors", "model-*.safetensors", "[0-9]_*/*.safetensors", "[0-9]_*/*.bin"
        )
        return folder if any(folder.glob("model*.safetensors")) else download("pytorch_model*.bin")

    return Source(name, commit, [name, commit], fetch)


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ModelError(
            f"Cannot get {name!r} from the Hugging Face Hub, and it is no folder on the driver. Check the name "
            f"and revision, and pass token= for a private or gated model. {type(error).__name__}: {error}"
        ) from None
