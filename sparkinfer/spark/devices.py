"""The hardware that Spark gave the running task."""

import ctypes
import os
from functools import cache
from itertools import count

from filelock import BaseFileLock, FileLock, Timeout
from pyspark import TaskContext

from sparkinfer.backends.base import Placement
from sparkinfer.errors import DeviceError
from sparkinfer.logs import warn_once
from sparkinfer.models.filesystem import node_folder
from sparkinfer.options import Device


def task_placement(device: Device) -> Placement:
    """Asked at every task: Spark gives a reused worker another GPU whenever it likes."""
    context = TaskContext.get()
    threads = max(int(context.cpus()), 1) if context else os.cpu_count() or 1
    if context:
        # The tokenizers library would otherwise start a thread for every core of the machine.
        os.environ["TOKENIZERS_PARALLELISM"] = str(threads > 1).lower()
        os.environ["RAYON_NUM_THREADS"] = str(threads)
    if device in ("cpu", -1):
        return Placement(None, threads)
    resource = context.resources().get("gpu") if context else None
    if context and resource and resource.addresses:
        gpus = local_indices(resource.addresses, os.environ.get("CUDA_VISIBLE_DEVICES"))
        share = min(float(context.getLocalProperty("spark.task.resource.gpu.amount") or 1), 1.0)
    else:
        visible = visible_gpus()
        first = _worker_slot()[0] if visible > 1 and context else 0
        gpus = [(first + i) % visible for i in range(visible)]
        # With no assignment, as many tasks as the node has cores for may share its GPUs.
        share = min(visible * threads / (os.cpu_count() or 1), 1.0) if context else 1.0
    if device == "auto" and not (gpus and _torch_can_use_gpus()):
        if gpus:
            warn_once(
                "no usable GPU",
                "This task has a GPU, but there is no driver for it or torch is not a CUDA build that suits the "
                "driver. Running on the CPU. Pass device=0 to make this an error.",
            )
        return Placement(None, threads)
    index = device if isinstance(device, int) else 0
    if index >= len(gpus):
        raise DeviceError(
            f"device={device} asks for a GPU, but this task has {len(gpus) or 'none'}. Pass device='auto', or give "
            "the executors GPUs with spark.executor.resource.gpu.amount and spark.task.resource.gpu.amount."
        )
    return Placement(gpus[index], threads, share)


def local_indices(addresses: list[str], visible: str | None) -> list[int]:
    """CUDA's numbers for Spark's addresses. `visible` is CUDA_VISIBLE_DEVICES, which renumbers the GPUs."""
    listed = [] if visible is None else [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]
    if all(address in listed for address in addresses):
        return [listed.index(address) for address in addresses]
    if len(listed) == len(addresses):  # The platform shows the task its own GPUs, and no others.
        return list(range(len(listed)))
    if all(address.isdigit() and (visible is None or int(address) < len(listed)) for address in addresses):
        return list(map(int, addresses))
    raise DeviceError(
        f"Spark gave this task the GPUs {addresses}, and CUDA_VISIBLE_DEVICES is {visible!r}. Make the discovery "
        "script print the GPUs as that variable lists them, or as indices."
    )


@cache
def visible_gpus() -> int:
    """Asks the driver, since importing torch for this would cost a worker that runs no torch model seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    found = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(found)) else found.value


def _torch_can_use_gpus() -> bool:
    if not visible_gpus():
        return False
    import torch

    return torch.cuda.is_available()


@cache
def _worker_slot() -> tuple[int, BaseFileLock]:
    """The lowest number that no other worker on this node holds, and the lock that holds it until this one ends."""
    for number in count():
        lock = FileLock(node_folder() / f"worker-slot-{number}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        return number, lock
    raise AssertionError
