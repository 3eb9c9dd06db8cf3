"""Text classification and regression, of single texts and of pairs."""

from typing import Literal

import numpy as np
import pyarrow as pa

from sparkinfer.errors import ModelError
from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import SCORED_TOKENS
from sparkinfer.options import Options, check_positive, check_value
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Encoded, Task, list_array, softmax, top_two_gap
from sparkinfer.tasks.windows import assemble, pair_windows, truncated_pairs, weighted_mean

Function = Literal["softmax", "sigmoid", "none"]

_SCORED = pa.struct([("label", pa.string()), ("score", pa.float32())])


class Classification(Task[Array]):
    """The state is each window's weight."""

    name = "classification"
    output = Output.SEQUENCE_LOGITS
    truncates_only_right = False

    def __init__(
        self, model: Model, options: Options, top_k: int | None = None, function_to_apply: Function | None = None
    ) -> None:
        super().__init__(model, options)
        check_positive(top_k=top_k)
        self.top_k = top_k
        self.labels = np.array(self.spec.labels, object)
        check_value("function_to_apply", function_to_apply, Function | None)
        self.function = function_to_apply or self._default_function()
        self.result_type = pa.struct([*_SCORED, ("scores", pa.list_(_SCORED))]) if top_k else _SCORED
        if self.spec.tokenizer.pair:
            self.signatures = (("text",), ("text", "text_pair"))

    def refuse_mistakes(self) -> None:
        super().refuse_mistakes()
        if SCORED_TOKENS in self.spec.config:
            raise ModelError(
                "This is a language model, and has no trained sequence classification head. If it is a reranker, "
                "use rerank_udf."
            )

    def encode(self, columns: Columns) -> Encoded[Array]:
        if len(columns) == 2:
            return self._encode_pairs(columns)
        template = self.spec.tokenizer.single
        tokens, room = self.model.tokenizer.encode(columns[0]), self.room(template)
        cut = self.cut_rows(tokens.lengths, room)
        windows = self.windows(tokens, room)
        return Encoded(assemble(template, windows), windows.rows, cut, windows.lengths)

    def _encode_pairs(self, columns: Columns) -> Encoded[Array]:
        template = self.pair_template
        first, second = map(self.model.tokenizer.encode, columns)
        room = self.room(template)
        cut = self.cut_rows(first.lengths + second.lengths, room)
        if self.long_text == "window":
            left, right, cut = pair_windows(first, second, room)
        else:
            left, right = truncated_pairs(first, second, room, self.spec.tokenizer.truncates_left)
        weights = np.where((first.lengths > second.lengths)[left.rows], left.lengths, right.lengths)
        return Encoded(assemble(template, left, right), left.rows, cut, weights)

    def decode(self, encoded: Encoded[Array], outputs: Array) -> pa.Array:
        return self.ranked(self.row_scores(encoded, outputs))

    def ranked(self, scores: Array) -> pa.Array:
        """The results for rows that have these scores for each label."""
        best = scores.argmax(axis=1)
        fields = [pa.array(self.labels[best], pa.string()), pa.array(scores.max(axis=1))]
        if self.top_k:
            order = np.argsort(-scores, axis=1, kind="stable")[:, : self.top_k]
            ranked = [
                pa.array(self.labels[order.ravel()], pa.string()),
                pa.array(np.take_along_axis(scores, order, 1).ravel()),
            ]
            counts = np.full(len(order), order.shape[1])
            fields.append(list_array(pa.StructArray.from_arrays(ranked, fields=list(_SCORED)), counts))
        return pa.StructArray.from_arrays(fields, fields=list(self.result_type))

    def margins(self, encoded: Encoded[Array], outputs: Array) -> Array:
        with np.errstate(invalid="ignore"):
            margins: Array = top_two_gap(self.row_logits(encoded, outputs))[encoded.owners]
        return margins

    def row_logits(self, encoded: Encoded[Array], outputs: Array) -> Array:
        """The rows' scores, back on the scale of logits."""
        scores = self.row_scores(encoded, outputs)
        if self.function == "none":
            return scores
        with np.errstate(divide="ignore", invalid="ignore"):
            logits: Array = np.log(scores if self.function == "softmax" else scores / (1 - scores))
        return logits

    def row_scores(self, encoded: Encoded[Array], outputs: Array) -> Array:
        return weighted_mean(self.scores(outputs), encoded.owners, encoded.state)

    def scores(self, logits: Array) -> Array:
        if self.function == "sigmoid":
            sigmoid: Array = np.exp(-np.logaddexp(0, -logits))
            return sigmoid
        return softmax(logits) if self.function == "softmax" else logits

    def _default_function(self) -> Function:
        problem = self.spec.config.get("problem_type")
        if problem == "regression":
            return "none"
        return "sigmoid" if problem == "multi_label_classification" or len(self.labels) == 1 else "softmax"
