"""Pins and downloads a model of the Hugging Face Hub. Only the driver ever does this."""

import json
import re
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from sparkinfer.errors import ModelError
from sparkinfer.logs import log
from sparkinfer.models.cache import Cache, stable_key

Token = str | bool | None

_COMMIT = re.compile("[0-9a-f]{40}")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.jinja", "*.py"]
_WEIGHTS = ["model.safetensors", "model-*.safetensors", "[0-9]_*/*.safetensors", "[0-9]_*/*.bin", "adapter_model.*"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "checkpoint-*/*"]


@contextmanager
def _progress_only_on_a_terminal() -> Iterator[None]:
    from huggingface_hub import utils

    hide = not (utils.are_progress_bars_disabled() or sys.stderr.isatty())
    with warnings.catch_warnings(action="ignore"):
        if hide:
            utils.disable_progress_bars()
        try:
            yield
        finally:
            if hide:
                utils.enable_progress_bars()


@_progress_only_on_a_terminal()
def pin(name: str, revision: str | None, token: Token, cache: Cache) -> str:
    """The commit that `revision` means now or, when the Hub cannot be reached, meant last."""
    from huggingface_hub import errors, hf_hub_download

    if revision and _COMMIT.fullmatch(revision):
        return revision
    remembered, last = cache.store.root / f"{stable_key('revision', name, revision or 'main')}.txt", ""
    with suppress(OSError):
        last = remembered.read_text(errors="replace")
    try:
        config = hf_hub_download(name, "config.json", revision=revision, token=token, cache_dir=cache.downloads)
    except Exception as error:
        if isinstance(error, errors.LocalEntryNotFoundError) and _COMMIT.fullmatch(last):
            log.info("The Hub is out of reach, so %s stays at the commit %s", name, last)
            return last
        raise _unavailable(name, token, error) from None
    commit = Path(config).parent.name
    if commit != last:
        with suppress(OSError):
            remembered.write_text(commit)
    return commit


def wanted_files(name: str, commit: str, token: Token, cache: Cache) -> list[str] | None:
    """The commit's small files, and one format of its weights. None if the Hub has never been reached for them."""
    from huggingface_hub import model_info

    remembered = cache.store.root / f"{stable_key('files', name, commit)}.json"
    with suppress(OSError, ValueError):
        return list(json.loads(remembered.read_bytes()))
    try:
        files = [file.rfilename for file in model_info(name, revision=commit, token=token).siblings or []]
    except Exception:  # Downloading gives the reason, unless the files are here already.
        return None
    weights = _WEIGHTS if any(_matches(file, _WEIGHTS[:2]) for file in files) else [*_WEIGHTS, "pytorch_model*.bin"]
    wanted = [file for file in files if _matches(file, _SMALL_FILES + weights) and not _matches(file, _OTHER_FORMATS)]
    with suppress(OSError):
        remembered.write_text(json.dumps(wanted), encoding="utf-8")
    return wanted


@_progress_only_on_a_terminal()
def download(name: str, commit: str, files: list[str] | None, token: Token, cache: Cache) -> Path:
    """File by file: when the Hub fails, `snapshot_download` hands back whatever part it has, without a word."""
    from huggingface_hub import hf_hub_download

    log.info("Downloading %s at %s", name, commit)
    fetch = partial(hf_hub_download, name, revision=commit, token=token, cache_dir=cache.downloads)
    try:
        with ThreadPoolExecutor(8) as pool:
            config, *_ = pool.map(fetch, dict.fromkeys(["config.json", *(files or [])]))
    except Exception as error:
        raise _unavailable(name, token, error) from None
    folder = Path(config).parent
    if files is None and not any(_matches(file.name, ["*.safetensors", "*.bin"]) for file in folder.iterdir()):
        raise _unavailable(name, token, ConnectionError("its files cannot be listed, and its weights are not here"))
    return folder


def _matches(file: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(file, pattern) for pattern in patterns)


def _unavailable(name: str, token: Token, error: Exception) -> ModelError:
    cause = " ".join(f"{type(error).__name__}: {error.__cause__ or error}".split())
    if isinstance(token, str) and token.strip():
        cause = cause.replace(token.strip(), "<token>")
    return ModelError(
        f"Cannot get {name!r} from the Hugging Face Hub, and it is no folder on the driver. Check the name, the "
        f"revision and the network, and pass token= for a private or gated model. {cause}"
    )
