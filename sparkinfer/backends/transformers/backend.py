"""The general backend, which runs whatever transformers can load."""

from typing import Any

from sparkinfer.backends.base import Backend, LoadedModel, Order, Setup
from sparkinfer.models.cache import Entry
from sparkinfer.models.outputs import ENCODER_OUTPUTS, Output


class Transformers(Backend):
    name = "transformers"
    outputs = ENCODER_OUTPUTS | {Output.GENERATED_TOKENS, Output.OBJECTS, Output.TRANSCRIPT}

    def prepare(self, order: Order) -> dict[str, Entry]:
        return {}

    def load(self, setup: Setup) -> LoadedModel[Any]:
        from sparkinfer.backends.transformers.encoder import TransformersEncoder
        from sparkinfer.backends.transformers.generator import TransformersGenerator
        from sparkinfer.backends.transformers.media import TransformersMediaEncoder
        from sparkinfer.backends.transformers.pipeline import TransformersPipeline
        from sparkinfer.backends.transformers.speech import TransformersSpeech

        if setup.model.spec.output is Output.OBJECTS:
            return TransformersPipeline(setup)
        if setup.model.spec.output is Output.TRANSCRIPT:
            return TransformersSpeech(setup)
        if setup.model.spec.output is Output.GENERATED_TOKENS:
            return TransformersGenerator(setup)
        return TransformersEncoder(setup) if setup.model.spec.medium == "text" else TransformersMediaEncoder(setup)
