"""What the packed backend runs."""

from typing import Any

from sparkinfer.backends.base import Backend, LoadedModel, Order, Setup
from sparkinfer.backends.packed.architectures import check_architecture
from sparkinfer.backends.packed.decoder.settings import Settings
from sparkinfer.models.cache import Entry
from sparkinfer.models.outputs import ENCODER_OUTPUTS, Output


class Packed(Backend):
    name = "packed"
    may_give_way = True
    outputs = ENCODER_OUTPUTS | {Output.GENERATED_TOKENS, Output.TRANSCRIPT}

    def prepare(self, order: Order) -> dict[str, Entry]:
        check_architecture(order.model.spec)
        if order.model.spec.output is Output.GENERATED_TOKENS:
            Settings.of(order.request.settings)
        return {}

    def load(self, setup: Setup) -> LoadedModel[Any]:
        if setup.model.spec.output is Output.GENERATED_TOKENS:
            from sparkinfer.backends.packed.decoder.model import PackedDecoder

            return PackedDecoder(setup)
        if setup.model.spec.medium == "image":
            from sparkinfer.backends.packed.vision import PackedVisionEncoder

            return PackedVisionEncoder(setup)
        if setup.model.spec.output is Output.TRANSCRIPT:
            from sparkinfer.backends.packed.decoder.whisper.model import PackedWhisper

            return PackedWhisper(setup)
        from sparkinfer.backends.packed.encoder import PackedEncoder

        return PackedEncoder(setup)
