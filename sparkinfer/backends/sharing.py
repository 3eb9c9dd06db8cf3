"""One copy of a model's weights for all the CPU workers of a node.

Processes that map one file share its pages. So weights that are used as stored stay in the prepared model's file,
and those that must be converted are converted once, into files in the node's folder.
"""

import ctypes
import hashlib
import math
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from sparkinfer import deletion
from sparkinfer.errors import ModelError
from sparkinfer.logs import warn_once
from sparkinfer.models.cache import Store, key_of, stamp
from sparkinfer.models.manifest import MANIFEST
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import WEIGHTS_FILE

PRIVATE_SHARE = 0.1
"""The part of a node's memory that its workers may spend on private copies of one model."""
_CGROUP = Path("/sys/fs/cgroup")
_NO_ROOM = (OSError, SafetensorError, ModelError)
"""What a full or read-only disk raises: by itself, through safetensors, and through the store."""
_STORED_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def should_share(model: Model, threads: int) -> bool:
    """Whether private copies, which are a little faster, would be too large if each core ran this model.

    The weights count at float32 whatever the precision, since a narrower one redoes some rows in float32.
    """
    with safe_open(model.folder / WEIGHTS_FILE, "pt") as file:
        size = 4 * sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return size * max(usable_cores() // threads, 1) > PRIVATE_SHARE * usable_memory()


def usable_memory() -> int:
    """The node's bytes, or the container's."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")])


def usable_cores() -> int:
    """The node's, or the container's."""
    cores = os.cpu_count() or 1
    match _limits("cpu.max") or _limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            return min(math.ceil(quota / period), cores)
    return cores


def _limits(*names: str) -> list[int]:
    """The numbers in these files of the control group, which say "max" or -1 for no limit."""
    with suppress(OSError):
        return [int(word) for name in names for word in (_CGROUP / name).read_text().split() if word.isdigit()]
    return []


def trim_heap() -> None:
    """Gives freed activations back to the node. With padded batches of many sizes, glibc would keep about 150 MB."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def shared_tensors(model: Model, recipe: object, convert: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """What `convert` gives, mapped from a file that the node's first worker wrote. `recipe`'s repr names it."""
    key = key_of("converted", stamp(model.folder / WEIGHTS_FILE))
    try:
        root = Store.of_node().root
        # Laid out as an attempt at an entry of the store, so that a model's files are listed and pruned as one.
        file = root / key / hashlib.sha256(repr(recipe).encode()).hexdigest()[:12] / WEIGHTS_FILE
        with FileLock(root / f"{key}.lock"):
            if not file.exists():
                _write_whole(convert(), file)
        os.utime(root / key)
        tensors = load_file(file)
    except _NO_ROOM as error:
        _warn_of_private_copies(error)
        return convert()
    return tuple(tensors[str(number)] for number in range(len(tensors)))


def _write_whole(tensors: tuple[Tensor, ...], file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    unfinished = file.with_suffix(".part")
    try:
        save_file({str(number): tensor for number, tensor in enumerate(tensors)}, unfinished)
        with unfinished.open("rb") as written:
            os.fsync(written)
        deletion.move(unfinished, file)
    finally:
        deletion.remove(file.parent, [unfinished.name] * unfinished.exists())


def shared_checkpoint(model: Model, dtype: torch.dtype) -> Path:
    """The model's folder, or the node's copy with its weights at `dtype`, which transformers can then map."""
    source = model.folder / WEIGHTS_FILE
    with safe_open(source, "pt") as file:
        slices = [file.get_slice(name) for name in file.keys()]  # noqa: SIM118
        stored_as = {part.get_dtype() for part in slices if len(part.get_shape()) > 1}
    if stored_as.isdisjoint(name for other, name in _STORED_TYPES.items() if other != dtype):
        return model.folder

    def write(folder: Path) -> None:
        shutil.copytree(model.folder, folder, ignore=shutil.ignore_patterns(WEIGHTS_FILE, MANIFEST), dirs_exist_ok=True)
        # The small ones too: older versions of transformers take the first tensor's type for that of all.
        tensors = {name: x.to(dtype) if x.dtype in _STORED_TYPES else x for name, x in load_file(source).items()}
        save_file(tensors, folder / WEIGHTS_FILE, {"format": "pt"})

    try:
        return Store.of_node().get(key_of("converted", stamp(source), str(dtype)), write)
    except _NO_ROOM as error:
        _warn_of_private_copies(error)
        return model.folder


def _warn_of_private_copies(error: Exception) -> None:
    warn_once(
        "converted weights",
        "Each worker keeps its own copy of some weights, because the node's folder cannot take them. Make room "
        f"there, or set SPARKINFER_LOCAL_DIR to another folder. The cause: {error}",
    )
