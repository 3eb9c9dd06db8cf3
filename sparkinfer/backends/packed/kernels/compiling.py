"""Compiles a kernel once a node.

Numba keeps its work beside the source file, and a worker's source is often in an archive that lasts for one
application. So a kernel runs from a copy of its module in the node's folder.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType

import numba
from llvmlite.binding import get_host_cpu_features, get_host_cpu_name

from sparkinfer.backends.packed.kernels import vectors
from sparkinfer.models.cache import Store, key_of

Kernel = Callable[..., None]
_FILE = "kernel.py"


@cache
def compiled(loop: Kernel, argument_types: str, **constants: int) -> Kernel:
    """`constants` become globals of the loop's module. The compiler unrolls the loops that they bound."""
    source = inspect.getsource(sys.modules[loop.__module__])
    machine = get_host_cpu_name(), get_host_cpu_features().flatten(), sys.version, numba.__version__
    key = key_of("kernels", source, inspect.getsource(vectors), loop.__name__, argument_types, constants, machine)

    def compile_or_read(folder: Path) -> Kernel:
        copy = ModuleType(key)
        sys.modules[key] = copy  # Numba finds a cached function's module by its name.
        exec(compile(source, folder / _FILE, "exec"), vars(copy))
        vars(copy).update(constants)
        decorate = numba.njit(
            f"void({argument_types})", cache=True, nogil=True, fastmath=vectors.FAST_MATH, error_model="numpy"
        )
        kernel: Kernel = decorate(vars(copy)[loop.__name__])
        return kernel

    def write(folder: Path) -> None:
        (folder / _FILE).write_text(source, encoding="utf-8")
        compile_or_read(folder)

    return compile_or_read(Store.of_node().get(key, write))
