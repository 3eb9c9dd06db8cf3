"""What the packed backend runs."""

from typing import Any

from sparkinfer.backends.base import Backend, LoadedModel, Order, Setup
from sparkinfer.backends.packed.architectures import describe
from sparkinfer.models.cache import Entry
from sparkinfer.models.outputs import ENCODER_OUTPUTS


class Packed(Backend):
    name = "packed"
    outputs = ENCODER_OUTPUTS

    def prepare(self, order: Order) -> dict[str, Entry]:
        describe(order.model.spec)
        return {}

    def load(self, setup: Setup) -> LoadedModel[Any]:
        from sparkinfer.backends.packed.encoder import PackedEncoder

        return PackedEncoder(setup)
