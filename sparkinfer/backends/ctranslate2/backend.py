"""What CTranslate2 runs, and its conversion."""

from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sparkinfer.backends.base import Backend, LoadedModel, Order, Setup, Unsupported
from sparkinfer.backends.ctranslate2.settings import REFUSAL_FILE, obstacle
from sparkinfer.errors import DeviceError
from sparkinfer.models.cache import Entry, Store, key_of
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import WEIGHTS_FILE

_LARGEST_CONVERTED = 4 << 30


class CTranslate2(Backend):
    name = "ctranslate2"
    outputs = frozenset({Output.GENERATED_TOKENS})
    may_give_way = True

    def prepare(self, order: Order) -> dict[str, Entry]:
        if reason := _obstacle(order):
            raise Unsupported(reason)
        entry = order.cache.get(_key(order.model_key), partial(_convert, order.model))
        if reason := _refusal(entry.path):
            raise Unsupported(reason)
        return {self.name: entry}

    def leads_on_gpu(self, order: Order) -> bool:
        """Until the packed decoder has been timed against it on hardware."""
        return _obstacle(order) is None

    def load(self, setup: Setup) -> LoadedModel[Any]:
        from sparkinfer.backends.ctranslate2.generator import CTranslate2Generator, compute_type

        precision = compute_type(setup)
        folder = setup.files.get(self.name)
        if folder is None:
            # The folder above an entry is named by its key.
            folder = Store.of_node().get(_key(setup.model.folder.parent.name), partial(_convert, setup.model))
            if reason := _refusal(folder):
                raise DeviceError(f"CTranslate2 cannot run this model, because {reason}.")
        return CTranslate2Generator(setup, folder, precision)


def _obstacle(order: Order) -> str | None:
    model = order.model
    if model.spec.is_causal and (model.folder / WEIGHTS_FILE).stat().st_size > _LARGEST_CONVERTED:
        return "converting a model of this size for CTranslate2 would take too much memory"
    return obstacle(model.spec, order.request.settings, order.options.precision)


def _key(model_key: str) -> str:
    return key_of(f"{model_key}-ctranslate2", version("ctranslate2"))


def _convert(model: Model, folder: Path) -> None:
    from sparkinfer.backends.ctranslate2.convert import convert

    convert(model, folder)


def _refusal(folder: Path) -> str | None:
    return (folder / REFUSAL_FILE).read_text(encoding="utf-8") if (folder / REFUSAL_FILE).exists() else None
