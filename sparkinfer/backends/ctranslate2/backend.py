"""What CTranslate2 runs, and its conversion on the driver."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from sparkinfer.backends.base import Backend, LoadedModel, Order, Setup, Unsupported
from sparkinfer.backends.ctranslate2.settings import REFUSAL_FILE, obstacle
from sparkinfer.models.cache import Entry, key_of
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import WEIGHTS_FILE

_LARGEST_CONVERTED = 4 << 30


class CTranslate2(Backend):
    name = "ctranslate2"
    outputs = frozenset({Output.GENERATED_TOKENS})
    may_give_way = True

    def prepare(self, order: Order) -> dict[str, Entry]:
        model = order.model
        if reason := obstacle(model.spec, order.request.settings, order.options.precision):
            raise Unsupported(reason)
        if model.spec.is_causal and (model.folder / WEIGHTS_FILE).stat().st_size > _LARGEST_CONVERTED:
            raise Unsupported("converting a model of this size would strain the driver's memory")

        def write(folder: Path) -> None:
            from sparkinfer.backends.ctranslate2.convert import convert

            convert(model, folder)

        entry = order.cache.get(key_of(f"{order.model_key}-ctranslate2", version("ctranslate2")), write)
        if (refusal := entry.path / REFUSAL_FILE).exists():
            raise Unsupported(refusal.read_text(encoding="utf-8"))
        return {self.name: entry}

    def load(self, setup: Setup) -> LoadedModel[Any]:
        from sparkinfer.backends.ctranslate2.generator import CTranslate2Generator

        return CTranslate2Generator(setup)
