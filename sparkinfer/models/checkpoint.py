"""Writes a model as a prepared folder."""

from pathlib import Path

from sparkinfer.errors import ModelError
from sparkinfer.models import loading, sentence_modules, setfit, staging, static_embeddings, token_scoring
from sparkinfer.models.assembly import assembled
from sparkinfer.models.checked_loading import check_vocabulary, load_checked
from sparkinfer.models.description import describe
from sparkinfer.models.outputs import Output
from sparkinfer.models.source import Source
from sparkinfer.models.spec import ModelSpec
from sparkinfer.models.speech_description import require_feature_extractor, with_speech
from sparkinfer.models.speech_spec import RECOGNITION


def write_prepared(source: Source, output: Output | None, pipeline: str | None, trust: bool, target: Path) -> None:
    with loading.quiet(), assembled(source, trust) as root:
        if static_embeddings.is_static(root):
            spec = static_embeddings.write(source.name, root, output, target)
        elif output is Output.SEQUENCE_LOGITS and setfit.is_setfit(root):
            body = _write_transformer(source, root, Output.VECTOR, None, trust, target)
            spec = setfit.with_head(source.name, body, root, target)
        else:
            spec = _write_transformer(source, root, output, pipeline, trust, target)
        spec.write(target)


def _write_transformer(
    source: Source, root: Path, output: Output | None, pipeline: str | None, trust: bool, target: Path
) -> ModelSpec:
    name = source.name
    if not (sentence_modules.transformer_folder(root) / "config.json").is_file():
        raise ModelError(
            f"{name} has no config.json. Name a folder written by save_pretrained, or one within it with subfolder=."
        )
    if output is Output.TRANSCRIPT:
        require_feature_extractor(name, root)
        pipeline = RECOGNITION
    with staging.with_settings_applied(name, root) as folder:
        loaded = load_checked(name, root, folder, output, pipeline, trust)
        if source.tokenizer and source.tokenizer.is_named:
            check_vocabulary(name, source.tokenizer.name, loaded)
        sentence_modules.copy(root, target)
        if token_scoring.was_converted(loaded.config):
            token_scoring.declare_classifier(target)
            root = target
        spec = describe(name, loaded, output, pipeline, root, target)
        if output is Output.TRANSCRIPT:
            spec = with_speech(name, spec, loaded, target)
        if loaded.network:
            loading.save_network(loaded.network, target)
        for part in filter(None, [loaded.tokenizer, *loaded.other_preprocessors]):
            if part is not loaded.tokenizer or spec.medium != "text":  # Describing a text's has saved it.
                part.save_pretrained(target)
    return spec
