"""Works out the specs of a loaded speech recognition model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from sparkinfer.errors import ModelError
from sparkinfer.models import loading
from sparkinfer.models.checked_loading import Loaded
from sparkinfer.models.sample_logits import best_of
from sparkinfer.models.spec import ModelSpec, SampleLogits
from sparkinfer.models.speech_spec import MEL_FILTERS_FILE, SpeechSpec, WhisperSpec
from sparkinfer.models.tokenizer_export import export_tokenizer
from sparkinfer.speech import sample_sound

_WINDOW_SECONDS = 30
"""For a model that has no window of its own. Few were trained on longer recordings."""
_LEAST_MULTILINGUAL_VOCABULARY = 51865


def require_feature_extractor(name: str, root: Path) -> None:
    if not any(root.glob("*processor_config.json")):
        raise ModelError(
            f"{name} has no preprocessor_config.json. Choose a speech recognition model, such as openai/whisper-base. "
            "If it is one, save its processor in the same folder, or pass that object as tokenizer=."
        )


def with_speech(name: str, spec: ModelSpec, loaded: Loaded, target: Path) -> ModelSpec:
    """Also writes the `SpeechSpec` to `target`, and what our own Whisper needs."""
    extractor = next(part for part in loaded.other_preprocessors if hasattr(part, "sampling_rate"))
    if loaded.tokenizer is None or loading.is_empty(loaded.tokenizer):
        raise loading.no_tokenizer(name)
    if loaded.config.model_type != "whisper":
        SpeechSpec(extractor.sampling_rate, _WINDOW_SECONDS, not loaded.network.can_generate()).write(target)
        return spec
    whisper = _whisper(name, loaded, extractor)
    codes = whisper.language_ids or ["en"]
    languages = {code: code for code in codes} | {key: code for key, code in TO_LANGUAGE_CODE.items() if code in codes}
    default = _declared_language(loaded.network.generation_config, whisper, languages)
    seconds = extractor.n_samples / extractor.sampling_rate
    SpeechSpec(extractor.sampling_rate, seconds, False, languages, default, whisper).write(target)
    np.save(target / MEL_FILTERS_FILE, np.asarray(extractor.mel_filters, np.float32))
    sample = _sample_logits(loaded.network, extractor, whisper)
    return replace(spec, tokenizer=export_tokenizer(loaded.tokenizer, target), sample_logits=sample)


def _whisper(name: str, loaded: Loaded, extractor: Any) -> WhisperSpec:
    """The ids are the tokenizer's, since many fine-tuned models have a generation config that lacks them."""
    ids, generation = loaded.tokenizer.get_vocab(), loaded.network.generation_config
    multilingual = getattr(generation, "is_multilingual", loaded.config.vocab_size >= _LEAST_MULTILINGUAL_VOCABULARY)
    task = getattr(generation, "task", None) or "transcribe"
    try:
        return WhisperSpec(
            fft_size=extractor.n_fft,
            hop=extractor.hop_length,
            start_id=ids["<|startoftranscript|>"],
            end_id=ids["<|endoftext|>"],
            task_id=ids[f"<|{task}|>"] if multilingual else None,
            no_timestamps_id=ids["<|notimestamps|>"],
            latest_first_timestamp=getattr(generation, "max_initial_timestamp_index", None),
            suppressed=list(generation.suppress_tokens or ()),
            suppressed_at_first=list(generation.begin_suppress_tokens or ()),
            language_ids={code: ids[f"<|{code}|>"] for code in LANGUAGES if multilingual and f"<|{code}|>" in ids},
        )
    except KeyError as error:
        raise ModelError(f"The tokenizer of {name} lacks {error}. Pass tokenizer= with a Whisper model.") from None


def _declared_language(generation: Any, whisper: WhisperSpec, languages: dict[str, str]) -> str | None:
    """A model that was fine-tuned on one language may name it."""
    if not whisper.language_ids:
        return "en"
    if named := getattr(generation, "language", None):
        return languages.get(str(named).strip("<|>").lower())
    forced = dict(getattr(generation, "forced_decoder_ids", None) or ()).get(1)
    return next((code for code, token in whisper.language_ids.items() if token == forced), None)


@torch.inference_mode()
def _sample_logits(network: Any, extractor: Any, whisper: WhisperSpec) -> SampleLogits | None:
    rate = extractor.sampling_rate
    features = extractor(sample_sound(rate), sampling_rate=rate, return_tensors="pt").input_features
    decoded = [whisper.start_id, whisper.no_timestamps_id]
    logits = network(input_features=features, decoder_input_ids=torch.tensor([decoded])).logits[0, -1]
    return best_of(logits, list(range(network.config.max_source_positions)), decoded, network.dtype)
