"""A prepared model: a transformers folder in a known form, with a card."""

import re
from functools import cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path

from sparkinfer.models.cache import Cache, Entry, key_of
from sparkinfer.models.card import Card, Head
from sparkinfer.models.source import Source
from sparkinfer.models.tokenizer import Tokenizer, load_tokenizer


class Model:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self.folder = folder
        self.trust_remote_code = trust_remote_code
        self.card = Card.read(folder)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder, self.card.tokenizer, self.trust_remote_code)


open_model = lru_cache(maxsize=4)(Model)


def prepare(source: Source, head: Head, trust_remote_code: bool, cache: Cache) -> Entry:
    def write(folder: Path) -> None:
        from sparkinfer.models.checkpoint import write_prepared  # Imports transformers, which takes seconds.

        write_prepared(source, head, trust_remote_code, folder)

    label = re.sub(r"[^\w.-]", "_", Path(source.name).name, flags=re.ASCII)[:60]
    return cache.get(key_of(label, source.identity, head, trust_remote_code, version("transformers")), write)
