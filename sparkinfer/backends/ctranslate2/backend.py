"""Runs a converted model."""

import ctypes
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import ctranslate2

from sparkinfer.backends.base import Backend, Setup, generated
from sparkinfer.backends.ctranslate2.settings import decoding_options
from sparkinfer.errors import DeviceError
from sparkinfer.sequences import Array, Sequences

_FAST = {"cpu": ("int8_float32", "float32"), "cuda": ("bfloat16", "float32")}


class CTranslate2(Backend):
    name = "ctranslate2"

    def __init__(self, setup: Setup) -> None:
        placement, settings = setup.placement, setup.settings
        device = "cpu" if placement.gpu is None else "cuda"
        if device == "cuda":
            _load_cublas()
        try:
            supported = ctranslate2.get_supported_compute_types(device, placement.gpu or 0)
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"CTranslate2 cannot use the GPU: {error}.") from error
        wanted = {"auto": ("float32",), "fast": _FAST[device]}.get(setup.precision, (setup.precision,))
        self.precision = next((kind for kind in wanted if kind in supported), "")
        if not self.precision:
            raise DeviceError(f"CTranslate2 has no {setup.precision} on {placement.device}.")
        self._causal = setup.model.card.is_causal
        self._model = (ctranslate2.Generator if self._causal else ctranslate2.Translator)(
            str(setup.files["ctranslate2"]),
            device=device,
            device_index=placement.gpu or 0,
            compute_type=self.precision,
            intra_threads=placement.threads,
            max_queued_batches=-1,
        )
        self._options = decoding_options(settings)
        forced = settings.get("forced_bos_token_id")
        self._prefix = [str(settings.get("decoder_start_token_id")), *([] if forced is None else [str(forced)])]
        self._forced_end = settings.get("forced_eos_token_id")
        beams = self._options["beam_size"]
        self.max_tokens = max(8192 // max(beams, 2), 512) if device == "cpu" else int(65536 * placement.share) // beams

    def start(self, batch: Sequences) -> Callable[[], Array]:
        wait = self._submit(batch)
        if self._model.device != "cpu":
            return wait
        outputs = wait()  # Tokenizing meanwhile would take a core that is another task's.
        return lambda: outputs

    def _submit(self, batch: Sequences) -> Callable[[], Array]:
        sources = [list(map(str, ids)) for ids in batch.tolist()]
        if self._causal:
            options = dict(self._options, include_prompt_in_result=False, asynchronous=True)
            options["max_length"], options["min_length"] = (options.pop(f"{x}_decoding_length") for x in ("max", "min"))
            # One prompt of a single token makes it return the whole batch's prompts as their output.
            longer = int((batch.lengths > 1).sum())
            parts = filter(None, (sources[:longer], sources[longer:]))
            pending = [result for part in parts for result in self._model.generate_batch(part, **options)]
            return lambda: generated(self._ids(result.result().sequences[0]) for result in pending)
        # Its default would cut the input silently.
        pending = self._model.translate_batch(
            sources, [self._prefix] * len(sources), max_input_length=0, asynchronous=True, **self._options
        )
        return lambda: generated(self._ids(result.result().hypotheses[0]) for result in pending)

    def close(self) -> None:
        del self._model

    def _ids(self, tokens: list[str]) -> list[int]:
        ids = list(map(int, tokens))
        unfinished = not ids or ids[-1] not in self._options["end_token"]
        return [*ids, self._forced_end] if unfinished and self._forced_end is not None else ids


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
