"""A tokenizer to which the spelling of a control token, such as `<|im_end|>`, is ordinary text."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence

import tokenizers

from sparkinfer.sequences import Sequences


def filled(parts: Sequence[str], texts: Sequence[str]) -> str:
    """A template's parts, with a text between each two."""
    return parts[0] + "".join(text + part for text, part in zip(texts, parts[1:], strict=True))


class LiteralTokenizer:
    """A copy of a tokenizer whose control tokens have other spellings, which no text can guess.

    They keep their ids and their rules for white space, so a template and the text within it are still tokenized
    as one string.
    """

    def __init__(self, original: tokenizers.Tokenizer, control_tokens: Mapping[str, int]) -> None:
        secret = secrets.token_hex(8)
        self._aliases = {spelling: f"<{secret}x{number}>" for spelling, number in control_tokens.items()}
        self._spellings = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))))
        description = json.loads(original.to_str())
        for token in description["added_tokens"]:
            token["content"] = self._alias(token["content"])
        model = description["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {self._alias(piece): number for piece, number in model["vocab"].items()}
        else:
            model["vocab"] = [[self._alias(piece), score] for piece, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = self._alias(model["unk_token"])
        if "merges" in model:
            is_text = self._aliases.keys().isdisjoint
            model["merges"] = [pair for pair in model["merges"] if is_text([*pair, "".join(pair)])]
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(description))

    def encode_between(self, parts: Sequence[str], rows: Sequence[Sequence[str]]) -> Sequences:
        """Each row's texts between the parts of a template. Only the template's control tokens count as such."""
        parts = [self._spellings.sub(lambda found: self._aliases[found[0]], part) for part in parts]
        encodings = self._backend.encode_batch_fast([filled(parts, row) for row in rows], add_special_tokens=False)
        return Sequences.of([encoding.ids for encoding in encodings])

    def _alias(self, spelling: str) -> str:
        return self._aliases.get(spelling, spelling)
