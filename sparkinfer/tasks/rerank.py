"""How well a document answers a query, as sentence-transformers' CrossEncoder scores it."""

import numpy as np
import pyarrow as pa

from sparkinfer.errors import ModelError
from sparkinfer.models.json_files import read_json
from sparkinfer.models.prepared import Model
from sparkinfer.options import Options
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Encoded
from sparkinfer.tasks.classification import Classification, Function
from sparkinfer.tasks.declared import refuse_unsupported

_FUNCTIONS: dict[str, Function] = {"Sigmoid": "sigmoid", "Identity": "none"}


class Rerank(Classification):
    name = "rerank"
    default_long_text = "truncate"

    def __init__(self, model: Model, options: Options) -> None:
        config, file = model.spec.config, model.folder / "config_sentence_transformers.json"
        declared = (
            read_json(file).get("activation_fn")
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
            or "Sigmoid"
        ).rpartition(".")[2]
        if len(model.spec.labels) != 1 or declared not in _FUNCTIONS:
            raise ModelError(
                f"A reranker gives one score, raw or through a sigmoid. This model gives {len(model.spec.labels)}, "
                f"through {declared}. Use classification_udf on the pair instead."
            )
        super().__init__(model, options, function_to_apply=_FUNCTIONS[declared])
        self.signatures = (("query", "document"),)
        self.result_type = pa.float32()
        assert self.spec.pooling is not None
        self.declared = self.spec.pooling

    def refuse_mistakes(self) -> None:
        refuse_unsupported(self.declared)

    def encode(self, columns: Columns) -> Encoded[Array]:
        if prompt := self.declared.default_prompt:
            columns = [[prompt + query for query in columns[0]], columns[1]]
        if self.declared.lower_case:
            columns = [[text.lower() for text in column] for column in columns]
        return super().encode(columns)

    def decode(self, encoded: Encoded[Array], outputs: Array) -> pa.Array:
        """A document in windows is as relevant as its best one."""
        firsts = np.flatnonzero(np.diff(encoded.owners, prepend=-1))
        return pa.array(np.maximum.reduceat(self.scores(outputs)[:, 0], firsts))
