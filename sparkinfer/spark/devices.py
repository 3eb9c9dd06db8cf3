"""The hardware that Spark gave the running task."""

import ctypes
import os

from pyspark import TaskContext

from sparkinfer.backends.base import Placement
from sparkinfer.errors import DeviceError
from sparkinfer.options import Device


def task_placement(device: Device) -> Placement:
    context = TaskContext.get()
    threads = max(int(context.cpus()), 1) if context else os.cpu_count() or 1
    if context:
        # The tokenizers library would otherwise start a thread for every core of the machine.
        os.environ["TOKENIZERS_PARALLELISM"] = str(threads > 1).lower()
        os.environ["RAYON_NUM_THREADS"] = str(threads)
    if device in ("cpu", -1):
        return Placement(None, threads)
    resource = context.resources().get("gpu") if context else None
    gpus = [int(address) for address in resource.addresses] if resource else list(range(_visible_gpus()))
    if device == "auto":
        return Placement(gpus[0] if gpus else None, threads)
    assert isinstance(device, int)
    if device >= len(gpus):
        raise DeviceError(
            f"device={device} was asked for, but this task has {len(gpus)} GPUs. Pass device='auto'."
        )
    return Placement(gpus[device], threads)


def _visible_gpus() -> int:
    """Asks the driver, since importing torch for this would cost a CTranslate2 worker seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value
