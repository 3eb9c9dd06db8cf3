"""Classification into the user's own labels, by a model of entailment."""

from collections.abc import Sequence

import numpy as np

from sparkinfer.errors import ModelError, OptionError
from sparkinfer.models.prepared import Model
from sparkinfer.options import Options, check_value
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Encoded, top_two_gap
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.windows import Windows, assemble, weighted_mean

HYPOTHESIS = "This example is {}."


def check_labels(labels: Sequence[str] | None, multi_label: bool, hypothesis_template: str) -> Sequence[str]:
    check_value("multi_label", multi_label, bool)
    named = isinstance(labels, list | tuple) and all(isinstance(x, str) and x.strip() for x in labels)
    if not labels or not named or len(set(labels)) < len(labels):
        raise OptionError(f"labels must be a list of distinct names, such as ['sport', 'law'], not {labels!r}.")
    if "{}" not in str(hypothesis_template):
        raise OptionError(f"hypothesis_template needs {{}} where the label goes, as in {HYPOTHESIS!r}.")
    return labels


class ZeroShot(Classification):
    name = "zero_shot"

    def __init__(
        self,
        model: Model,
        options: Options,
        labels: Sequence[str] | None = None,
        multi_label: bool = False,
        hypothesis_template: str = HYPOTHESIS,
        top_k: int | None = None,
    ) -> None:
        if multi_label and labels and not top_k:
            top_k = len(labels)
        super().__init__(model, options, top_k or None)
        labels = check_labels(labels, multi_label, hypothesis_template)
        entailments = [i for i, label in enumerate(self.spec.labels) if label.lower().startswith("entail")]
        if not entailments:
            raise ModelError(
                f"This model's labels are {self.spec.labels[:5]}, and none is 'entailment'. "
                "Choose a model that was trained on natural language inference."
            )
        self.signatures = (("text",),)
        self.labels = np.array(labels, object)
        self.entailment = entailments[0]
        self.contradiction = -1 if self.entailment == 0 else 0
        self.function = "sigmoid" if multi_label or len(labels) == 1 else "softmax"
        self.hypotheses = model.tokenizer.encode([hypothesis_template.replace("{}", label) for label in labels])
        self.room(self.pair_template, int(self.hypotheses.lengths.max()))

    def encode(self, columns: Columns) -> Encoded[Array]:
        tokens, hypotheses = self.model.tokenizer.encode(columns[0]), self.hypotheses
        room = self.room(self.pair_template, int(hypotheses.lengths.max()))
        cut = self.cut_rows(tokens.lengths, room)
        windows = self.windows(tokens, room)
        # Each window, beside each hypothesis in turn.
        which = np.tile(np.arange(len(hypotheses)), len(windows.rows))
        rows, offsets, lengths = (x.repeat(len(hypotheses)) for x in (windows.rows, windows.offsets, windows.lengths))
        if self.long_text == "truncate":
            lengths = np.minimum(tokens.lengths[rows], self.room(self.pair_template) - hypotheses.lengths[which])
            offsets = (tokens.lengths[rows] - lengths) * self.spec.tokenizer.truncates_left
        premises = Windows(tokens, rows, offsets, lengths)
        beside = Windows(hypotheses, which, np.zeros_like(which), hypotheses.lengths[which])
        return Encoded(assemble(self.pair_template, premises, beside), rows, cut, windows.lengths)

    def margins(self, encoded: Encoded[Array], outputs: Array) -> Array:
        """Each label has its own sequences, and only those near the best label can change the answer."""
        logits = self.row_logits(encoded, outputs)
        with np.errstate(invalid="ignore"):
            behind = logits.max(axis=1, keepdims=True) - logits
            margins = np.maximum(behind, top_two_gap(logits)[:, None])
        own: Array = margins[encoded.owners, np.arange(len(encoded.owners)) % len(self.labels)]
        return own

    def row_scores(self, encoded: Encoded[Array], outputs: Array) -> Array:
        logits = outputs.reshape(-1, len(self.labels), outputs.shape[1])
        # Each label stands against its own contradiction, or else against the other labels.
        against = logits[..., self.contradiction] if self.function == "sigmoid" else 0
        scores = self.scores(logits[..., self.entailment] - against)
        return weighted_mean(scores, encoded.owners[:: len(self.labels)], encoded.state)
