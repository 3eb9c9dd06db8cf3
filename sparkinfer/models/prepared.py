"""A prepared model: a transformers folder in a known form, with its spec."""

import copy
import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path

from sparkinfer.errors import ModelError
from sparkinfer.models.cache import LAYOUT, Cache, Entry, key_of
from sparkinfer.models.image_processor import ImageProcessor, load_image_processor
from sparkinfer.models.manifest import contents, copy_sealed
from sparkinfer.models.outputs import Output
from sparkinfer.models.sound_processor import SoundProcessor
from sparkinfer.models.source import Source
from sparkinfer.models.spec import ModelSpec
from sparkinfer.models.tokenizer import Tokenizer, load_tokenizer

_PURPOSE_FILE = "sparkinfer-purpose.json"


class Model:
    variant: tuple[object, ...] = ()
    """What tells it from its folder's own model, among loaded models and exported graphs."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self.folder = folder
        self.trust_remote_code = trust_remote_code
        self.spec = ModelSpec.read(folder)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder, self.spec.tokenizer, self.trust_remote_code)

    @cached_property
    def image_processor(self) -> ImageProcessor:
        return load_image_processor(self.folder, self.spec.image_steps, self.trust_remote_code)

    @cached_property
    def sound_processor(self) -> SoundProcessor:
        return SoundProcessor(self.folder, self.trust_remote_code)

    @cached_property
    def text_tower(self) -> "Model":
        """The same files, as a model of text."""
        assert self.spec.text_tower is not None
        tower = Model(self.folder, self.trust_remote_code)
        tower.spec, tower.variant = self.spec.text_tower, ("text",)
        return tower


class _NoModel(Model):
    def __init__(self) -> None:
        self.spec = ModelSpec(None, {}, window=1, max_positions=None)


open_model = lru_cache(maxsize=4)(Model)
NO_MODEL = _NoModel()
"""What a task gets that can do without a model, and was given none."""


@lru_cache(maxsize=4)
def with_pooling(model: Model, modes: tuple[str, ...], steps: tuple[str, ...]) -> Model:
    """The same files, which every backend then pools and finishes in this way."""
    assert model.spec.pooling is not None
    changed = copy.copy(model)
    changed.spec = replace(model.spec, pooling=replace(model.spec.pooling, modes=list(modes), steps=list(steps)))
    changed.variant = *model.variant, modes, steps
    return changed


def prepare(
    source: Source, output: Output | None, pipeline: str | None, trust_remote_code: bool, cache: Cache
) -> Entry:
    """`pipeline` names the task, for `Output.OBJECTS`."""
    purpose: list[object] = [LAYOUT, output and output.value, pipeline, trust_remote_code, version("transformers")]

    def write(folder: Path) -> None:
        root = source.fetch()
        if output is Output.VECTOR and not source.complete and not any(map(_declares_modules, (source, source.base))):
            raise ModelError(
                f"The Hub is out of reach, and the local copy of {source.name} may lack the files that declare its "
                f"pooling. Run once with the Hub or, if it has no such files, pass the folder {root} as the model."
            )
        if not source.tokenizer and _is_prepared(root, purpose):
            copy_sealed(root, folder)
            return
        from sparkinfer.models.checkpoint import write_prepared  # Imports transformers, which takes seconds.

        write_prepared(source, output, pipeline, trust_remote_code, folder)
        (folder / _PURPOSE_FILE).write_text(json.dumps(purpose), encoding="utf-8")

    label = re.sub(r"[^\w.-]", "_", "-".join(Path(source.name).parts[-2:]), flags=re.ASCII)[-60:].lstrip("._-")
    return cache.get(key_of(source.label or label, source.identity, purpose), write)


def _declares_modules(source: Source | None) -> bool:
    return source is not None and (source.fetch() / "modules.json").exists()


def _is_prepared(folder: Path, purpose: list[object]) -> bool:
    """A copy of a prepared folder is also a plain model folder, which another release prepares again."""
    with suppress(OSError, ValueError):
        return json.loads((folder / _PURPOSE_FILE).read_bytes()) == purpose and bool(contents(folder))
    return False
