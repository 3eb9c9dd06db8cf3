"""Pins and downloads a model of the Hugging Face Hub. Only the driver ever does this."""

import json
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from sparkinfer.errors import ModelError
from sparkinfer.logs import log
from sparkinfer.models.cache import Cache, stable_key
from sparkinfer.models.json_files import inner_path, read_json

Token = str | bool | None

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""A model's weights are in the first of these that it has. An index names the shards."""

_COMMIT = re.compile("[0-9a-f]{40}")
_MAIN_FILES = ("config.json", "adapter_config.json", "modules.json", "tokenizer_config.json", "tokenizer.json")
"""Whatever we can load has one of these."""
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.jinja", "*.py"]
_OTHER_WEIGHTS = ["[0-9]_*/*.safetensors", "[0-9]_*/*.bin", "adapter_model.*", "model_head.pkl"]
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


@dataclass(frozen=True, repr=False)
class Repository:
    """A repository of the Hub, or one folder of it. Files are named from that folder."""

    name: str
    subfolder: str
    token: Token
    cache: Cache

    @_progress_only_on_a_terminal()
    def pin(self, revision: str | None) -> str:
        """The commit that `revision` means now or, when the Hub cannot be reached, meant last."""
        from huggingface_hub import errors

        if revision and _COMMIT.fullmatch(revision):
            return revision
        remembered, last = self.cache.store.root / f"{stable_key('revision', self.name, revision or 'main')}.txt", ""
        with suppress(OSError):
            last = remembered.read_text(errors="replace")
        try:
            main_file = self._main_file(revision)
        except Exception as error:
            if isinstance(error, errors.LocalEntryNotFoundError) and _COMMIT.fullmatch(last):
                log.info("The Hub is out of reach, so %s stays at the commit %s", self.name, last)
                return last
            raise self._unavailable(error) from None
        commit = main_file.parents[len(Path(self.subfolder).parts)].name
        if commit != last:
            with suppress(OSError):
                remembered.write_text(commit)
        return commit

    def wanted_files(self, commit: str) -> list[str] | None:
        """The commit's small files, and one format of its weights. None if the Hub has never been reached for them."""
        from huggingface_hub import model_info

        key = stable_key("files", self.name, commit, *filter(None, [self.subfolder]))
        remembered = self.cache.store.root / f"{key}.json"
        with suppress(OSError, ValueError):
            return list(json.loads(remembered.read_bytes()))
        try:
            listed = model_info(self.name, revision=commit, token=self.token).siblings or []
        except Exception:  # Downloading gives the reason, unless the files are here already.
            return None
        prefix = self._path("")
        files = [file.rfilename.removeprefix(prefix) for file in listed if file.rfilename.startswith(prefix)]
        patterns = _SMALL_FILES + _OTHER_WEIGHTS + [file for file in WEIGHT_FILES if file in files][:1]
        wanted = [file for file in files if _matches(file, patterns) and not _matches(file, _OTHER_FORMATS)]
        with suppress(OSError):
            remembered.write_text(json.dumps(wanted), encoding="utf-8")
        return wanted

    @_progress_only_on_a_terminal()
    def download(self, commit: str, files: list[str] | None, with_weights: bool = True) -> Path:
        """File by file: when the Hub fails, `snapshot_download` hands back whatever part it has, without a word."""
        log.info("Downloading %s at %s", self.name, commit)
        wanted = [file for file in files or [] if with_weights or _matches(file, _SMALL_FILES)]
        try:
            main_file = next((file for file in _MAIN_FILES if file in wanted), None)
            folder = (self._fetch(main_file, commit) if main_file else self._main_file(commit)).parent
            self._fetch_all(wanted, commit)
            if with_weights:
                self._fetch_all(_shards(folder), commit)
        except Exception as error:
            raise self._unavailable(error) from None
        has_weights = any(_matches(file.name, ["*.safetensors", "*.bin"]) for file in folder.iterdir())
        if with_weights and files is None and not has_weights:
            raise self._unavailable(ConnectionError("its files cannot be listed, and its weights are not here"))
        return folder

    def _main_file(self, revision: str | None) -> Path:
        from huggingface_hub import errors

        unreachable = None
        for file in _MAIN_FILES:
            try:
                return self._fetch(file, revision, local_files_only=unreachable is not None)
            except errors.LocalEntryNotFoundError as error:
                unreachable = unreachable or error
            except errors.EntryNotFoundError:
                continue
        raise unreachable or ModelError(
            f"{self.name} has no {self._path('config.json')}. If its model is in another folder, pass subfolder=."
        )

    def _fetch(self, file: str, revision: str | None, local_files_only: bool = False) -> Path:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(
            self.name,
            self._path(file),
            revision=revision,
            token=self.token,
            cache_dir=self.cache.downloads,
            local_files_only=local_files_only,
        )
        return Path(path)

    def _fetch_all(self, files: Iterable[str], commit: str) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda file: self._fetch(file, commit), files))

    def _path(self, file: str) -> str:
        return f"{self.subfolder}/{file}" if self.subfolder else file

    def _unavailable(self, error: Exception) -> ModelError:
        if isinstance(error, ModelError):
            return error
        cause = " ".join(f"{type(error).__name__}: {error.__cause__ or error}".split())
        if isinstance(self.token, str) and self.token.strip():
            cause = cause.replace(self.token.strip(), "<token>")
        return ModelError(
            f"Cannot get {self.name!r} from the Hugging Face Hub, and it is no folder on the driver. Check the name, "
            f"the revision and the network, and pass token= for a private or gated model. {cause}"
        )


def _shards(folder: Path) -> list[str]:
    weights = next((file for file in WEIGHT_FILES if (folder / file).exists()), "")
    if not weights.endswith(".index.json"):
        return []
    return sorted({inner_path(shard, weights) for shard in read_json(folder / weights)["weight_map"].values()})


def _matches(file: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(file, pattern) for pattern in patterns)
