"""What the backends that run on torch share: precision, budgets, and copies to and from the device."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

import torch

from sparkinfer.backends.base import LoadedModel, Setup
from sparkinfer.backends.packed.layers.arithmetic import Arithmetic, Network, build_fastest
from sparkinfer.errors import DeviceError
from sparkinfer.logs import log
from sparkinfer.sequences import Array, BatchType

_CPU_TOKENS = 1024
"""Larger batches fall out of a core's cache."""


class TorchModel(LoadedModel[BatchType]):
    probes_half = False
    """Whether to check half precision on loading, for models whose architecture we do not know."""

    def __init__(self, setup: Setup) -> None:
        self.placement = setup.placement
        self.device = torch.device(setup.placement.device)
        if self.on_gpu and not torch.cuda.is_available():
            raise DeviceError(
                f"This task has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build of "
                "torch that suits the driver, or pass device='cpu'."
            )
        self.use_arithmetic(Arithmetic.of(setup))
        self.use_threads(setup.placement.threads)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def on_device(self) -> AbstractContextManager[object]:
        """Makes this model's GPU the current one, if it has one."""
        return torch.cuda.device(self.device) if self.on_gpu else nullcontext()

    def build_network(
        self,
        setup: Setup,
        width: int | None,
        build: Callable[[Arithmetic], Network],
        run_probe: Callable[[Network], Array],
    ) -> Network:
        """See `build_fastest`. This model's precision becomes that of the network."""
        network, arithmetic = build_fastest(setup, width, build, run_probe, self.probes_half)
        self.use_arithmetic(arithmetic)
        self.log_arithmetic()
        return network

    def log_arithmetic(self) -> None:
        log.info("The arithmetic on %s is %s", self.device, self.arithmetic)

    def use_arithmetic(self, arithmetic: Arithmetic) -> None:
        self.arithmetic, self.precision, self.dtype = arithmetic, arithmetic.precision, arithmetic.dtype
        self.close_call_margin = arithmetic.close_call_margin

    def use_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def release_memory(self) -> None:
        gc.collect()
        if self.on_gpu:
            _empty_cache()

    def peak_gpu_memory(self) -> int:
        return torch.cuda.max_memory_reserved(self.device) if self.on_gpu else 0

    def close(self) -> None:
        vars(self).clear()
        gc.collect()
        if torch.cuda.is_initialized():
            _empty_cache()

    def token_budget(self, bytes_a_token: int, most: int) -> int:
        """On a GPU, what fits in half of this task's share of the free memory, up to `most`."""
        if not self.on_gpu:
            return _CPU_TOKENS * self.placement.threads
        free, _ = torch.cuda.mem_get_info(self.device)
        return max(min(int(free * self.placement.share / 2) // bytes_a_token, most), 1)

    def upload(self, values: Array) -> torch.Tensor:
        tensor = torch.from_numpy(values)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.on_gpu else tensor

    def download(self, outputs: torch.Tensor) -> Callable[[], Array]:
        """Starts the copy to the host without waiting, so that the caller can tokenize meanwhile."""
        host = outputs.float().to("cpu", non_blocking=True)
        if not self.on_gpu:
            return host.numpy
        copied = torch.cuda.current_stream(self.device).record_event()

        def wait() -> Array:
            copied.synchronize()
            return host.numpy()

        return wait


def _empty_cache() -> None:
    # After a CUDA graph's capture broke off, older versions of torch raise here. They still reuse the memory.
    with suppress(RuntimeError):
        torch.cuda.empty_cache()
