"""Runs a converted model."""

import ctypes
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ctranslate2

from sparkinfer.backends.base import BatchLimits, LoadedModel, Request, Setup, generated
from sparkinfer.backends.ctranslate2.settings import decoding_options
from sparkinfer.backends.key_value_budget import KeyValueBudget
from sparkinfer.errors import DeviceError
from sparkinfer.sequences import Array, Sequences

_FAST = {"cpu": ("int8_float32", "float32"), "cuda": ("bfloat16", "float32")}


class CTranslate2Generator(LoadedModel[Sequences]):
    backend = "ctranslate2"

    def __init__(self, setup: Setup, folder: Path, precision: str) -> None:
        self._placement = placement = setup.placement
        self._spec, self._causal, self.precision = setup.model.spec, setup.model.spec.is_causal, precision
        self._model = (ctranslate2.Generator if self._causal else ctranslate2.Translator)(
            str(folder),
            device="cpu" if placement.gpu is None else "cuda",
            device_index=placement.gpu or 0,
            compute_type=self.precision,
            intra_threads=placement.threads,
            max_queued_batches=-1,
        )
        self._budget = KeyValueBudget.of(placement)

    def limits(self, request: Request) -> BatchLimits:
        beams, on_cpu = request.settings.get("num_beams", 1), self._placement.gpu is None
        fastest = max(8192 // max(beams, 2), 512) if on_cpu else int(65536 * self._placement.share) // beams
        item_size = 2 if self.precision.endswith("float16") else 4
        return self._budget.batch_limits(self._spec, request.settings, item_size, BatchLimits(fastest))

    def start(self, batch: Sequences, request: Request) -> Callable[[], Array]:
        sources = [list(map(str, ids)) for ids in batch.tolist()]
        options = decoding_options(request.settings)
        pending = self._continue(sources, options) if self._causal else self._translate(sources, options, request)

        def wait() -> Array:
            results = (job.result() for job in pending)
            texts = ((result.sequences if self._causal else result.hypotheses)[0] for result in results)
            forced_end = request.settings.get("forced_eos_token_id")
            return generated(_ids(tokens, options["end_token"], forced_end) for tokens in texts)

        if self._model.device != "cpu":
            return wait
        outputs = wait()  # Tokenizing meanwhile would take a core that is another task's.
        return lambda: outputs

    def close(self) -> None:
        del self._model

    def _continue(self, prompts: list[list[str]], options: dict[str, Any]) -> list[Any]:
        options = dict(options, include_prompt_in_result=False, asynchronous=True)
        options["max_length"] = options.pop("max_decoding_length")
        options["min_length"] = options.pop("min_decoding_length")
        # One prompt of a single token makes it return the whole batch's prompts as their output.
        longer = sum(len(prompt) > 1 for prompt in prompts)
        parts = filter(None, (prompts[:longer], prompts[longer:]))
        return [job for part in parts for job in self._model.generate_batch(part, **options)]

    def _translate(self, sources: list[list[str]], options: dict[str, Any], request: Request) -> list[Any]:
        first_tokens = map(request.settings.get, ("decoder_start_token_id", "forced_bos_token_id"))
        prefix = [str(token) for token in first_tokens if token is not None]
        # Its default would cut the input silently.
        jobs: list[Any] = self._model.translate_batch(
            sources, [prefix] * len(sources), max_input_length=0, asynchronous=True, **options
        )
        return jobs


def compute_type(setup: Setup) -> str:
    """CTranslate2's name for the precision. Raises `DeviceError` if it cannot run here at all."""
    placement = setup.placement
    device = "cpu" if placement.gpu is None else "cuda"
    if device == "cuda":
        _load_cublas()
    try:
        supported = ctranslate2.get_supported_compute_types(device, placement.gpu or 0)
    except (RuntimeError, ValueError) as error:
        raise DeviceError(f"CTranslate2 cannot use the GPU: {error}.") from error
    for kind in {"auto": ("float32",), "fast": _FAST[device]}.get(setup.precision, (setup.precision,)):
        if kind in supported:
            return kind
    raise DeviceError(f"CTranslate2 has no {setup.precision} on {placement.device}.")


def _ids(tokens: list[str], ends: list[int], forced_end: int | None) -> list[int]:
    ids = list(map(int, tokens))
    unfinished = not ids or ids[-1] not in ends
    return [*ids, forced_end] if unfinished and forced_end is not None else ids


def _load_cublas() -> None:
    """CTranslate2 opens cuBLAS 12 at its first product, and does not look where pip puts it."""
    nvidia = find_spec("nvidia")
    folders = [Path(root, "cublas", "lib") for root in (nvidia and nvidia.submodule_search_locations) or []]
    for folder in [*folders, Path()]:
        try:
            ctypes.CDLL(str(folder / "libcublas.so.12"))
        except OSError:
            continue
        return
    raise DeviceError("CTranslate2 needs cuBLAS 12 on a GPU: install the package nvidia-cublas-cu12.")
