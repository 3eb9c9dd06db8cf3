"""Pins and downloads a model of the Hugging Face Hub. Only the driver ever does this."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sparkinfer.errors import ModelError
from sparkinfer.logs import log
from sparkinfer.models.cache import Cache, key_of

Token = str | bool | None

_COMMIT = re.compile("[0-9a-f]{40}")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.jinja", "*.py"]
_WEIGHTS = ["model.safetensors", "model-*.safetensors", "[0-9]_*/*.safetensors", "[0-9]_*/*.bin"]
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
    remembered, last = cache.store.root / f"{key_of('revision', name, revision or 'main')}.txt", ""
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


@_progress_only_on_a_terminal()
def download(name: str, commit: str, token: Token, cache: Cache) -> Path:
    """Takes one format of the weights: a repository often has five."""
    from huggingface_hub import snapshot_download

    log.info("Downloading %s at %s", name, commit)
    for weights in (_WEIGHTS, ["pytorch_model*.bin"]):
        try:
            folder = snapshot_download(
                name,
                revision=commit,
                token=token,
                cache_dir=cache.downloads,
                allow_patterns=_SMALL_FILES + weights,
                ignore_patterns=_OTHER_FORMATS,
            )
        except Exception as error:
            raise _unavailable(name, token, error) from None
        if any(Path(folder).glob("model*.safetensors")):
            break
    else:
        # When the Hub fails, its client hands back whatever part it has, without a word.
        if not any(Path(folder).glob("pytorch_model*.bin")):
            raise _unavailable(name, token, FileNotFoundError("no PyTorch or safetensors weights arrived"))
    return Path(folder)


def _unavailable(name: str, token: Token, error: Exception) -> ModelError:
    cause = " ".join(f"{type(error).__name__}: {error.__cause__ or error}".split())
    if isinstance(token, str) and token.strip():
        cause = cause.replace(token.strip(), "<token>")
    return ModelError(
        f"Cannot get {name!r} from the Hugging Face Hub, and it is no folder on the driver. Check the name, the "
        f"revision and the network, and pass token= for a private or gated model. {cause}"
    )
