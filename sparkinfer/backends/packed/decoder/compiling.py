"""Compiles the loops once a node.

Numba keeps its work beside the source file, and a worker's source is often in an archive that lasts for one
application. So the loops run from a copy in the node's folder.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numba
from llvmlite.binding import get_host_cpu_features, get_host_cpu_name

from sparkinfer.backends.packed.decoder import loops
from sparkinfer.models.cache import Store, key_of

_FILE = "loops.py"
_FLOATS, _HEADS, _INDICES, _IDS = "f4[:, ::1]", "f4[:, :, ::1]", "i4[:, ::1]", "i8[:, ::1]"


class Compiled(NamedTuple):
    attend: Callable[..., None]
    top_k: Callable[..., None]
    log_sum_exp: Callable[..., None]
    dot_rows: Callable[..., None]


@cache
def compiled_loops(head_size: int) -> Compiled:
    source = inspect.getsource(loops)
    machine = get_host_cpu_name(), get_host_cpu_features().flatten(), sys.version, numba.__version__

    def write(folder: Path) -> None:
        (folder / _FILE).write_text(source, encoding="utf-8")
        _compile_or_read(folder / _FILE, source, head_size)

    folder = Store.of_node().get(key_of("kernels", source, head_size, machine), write)
    return _compile_or_read(folder / _FILE, source, head_size)


def _compile_or_read(file: Path, source: str, head_size: int) -> Compiled:
    copy = ModuleType(f"{loops.__name__}_{head_size}")
    sys.modules[copy.__name__] = copy  # Numba finds a cached function's module by its name.
    exec(compile(source, file, "exec"), vars(copy))

    def jit(loop: Callable[..., None], *argument_types: str) -> Callable[..., None]:
        signature = f"void({', '.join(argument_types)})"
        decorate = numba.njit(signature, cache=True, nogil=True, fastmath=loops.FAST_MATH, error_model="numpy")
        compiled: Callable[..., None] = decorate(loop)
        return compiled

    return Compiled(
        jit(copy.attention_for(head_size), *[_HEADS] * 3, *[_INDICES] * 3, "f4", "i8", _FLOATS, _HEADS),
        jit(copy.top_k, _FLOATS, _FLOATS, _IDS),
        jit(copy.log_sum_exp, _FLOATS, _FLOATS),
        jit(copy.dot_rows, _FLOATS, _IDS, _FLOATS, _FLOATS),
    )
