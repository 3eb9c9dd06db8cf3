"""Loading with transformers, in the same way on its versions 4 and 5."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from packaging.version import Version
from transformers.models.auto import modeling_auto

from sparkinfer.errors import ModelError
from sparkinfer.models.json_files import read_json
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import Medium

_DTYPE = "dtype" if Version(transformers.__version__) >= Version("4.56") else "torch_dtype"
PREPROCESSORS = ("tokenizer", "image_processor", "feature_extractor", "processor")
_AUTO_CLASSES: dict[Output, str] = {
    Output.SEQUENCE_LOGITS: "AutoModelForSequenceClassification",
    Output.TOKEN_LOGITS: "AutoModelForTokenClassification",
    Output.SPAN_LOGITS: "AutoModelForQuestionAnswering",
    Output.VECTOR: "AutoModel",
    Output.GENERATED_TOKENS: "AutoModelForSeq2SeqLM",
}


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' reports and progress bars. We check what they warn of ourselves."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            logging.disable_progress_bar()
            yield
    finally:
        logging.set_verbosity(level)
        if bars:
            with warnings.catch_warnings(action="ignore"):
                logging.enable_progress_bar()


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    with quiet():
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def has_two_towers(config: Any) -> bool:
    """Whether it embeds images and texts alike, as CLIP does."""
    known = {*modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES, "vision-text-dual-encoder"}
    return config.model_type in known and not _classifies_images(config)


def medium_of(config: Any, output: Output | None) -> Medium:
    """What a model reads when it classifies or embeds. A language model that can also see reads text."""
    if output not in (Output.SEQUENCE_LOGITS, Output.VECTOR):
        return "text"
    if config.model_type in modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES:
        return "audio"
    sees = config.model_type in modeling_auto.MODEL_FOR_IMAGE_MAPPING_NAMES or hasattr(config, "num_channels")
    has_words = hasattr(config, "vocab_size") and hasattr(config, "max_position_embeddings")  # BEiT's are for patches.
    reads_text = has_words or hasattr(config, "text_config")
    return "image" if (sees and not reads_text) or _classifies_images(config) or has_two_towers(config) else "text"


def _classifies_images(config: Any) -> bool:
    return any("ImageClassification" in name for name in config.architectures or ())


def _media_class(config: Any, output: Output) -> str | None:
    """The class that loads a model of images or sound."""
    medium = medium_of(config, output)
    if medium == "text":
        return None
    if output is Output.SEQUENCE_LOGITS and not has_two_towers(config):
        return f"AutoModelFor{medium.title()}Classification"
    return next((name for name in config.architectures or () if name.endswith("WithProjection")), "AutoModel")


def load_network(folder: Path, output: Output, trust_remote_code: bool, dtype: Any, **more: Any) -> Any:
    auto_class, config = _AUTO_CLASSES[output], load_config(folder, trust_remote_code)
    if output is Output.VECTOR and config.model_type in ("t5", "mt5", "umt5"):
        auto_class = "AutoModelForTextEncoding"
    elif output is Output.GENERATED_TOKENS and not config.is_encoder_decoder:
        auto_class = "AutoModelForCausalLM"
    more = _attention(config.model_type) | more
    if config.model_type == "vit_mae":
        more["mask_ratio"] = 0.0  # Or it hides most of the patches, at random.
    with quiet():
        return getattr(transformers, _media_class(config, output) or auto_class).from_pretrained(
            folder, trust_remote_code=trust_remote_code, weights_only=True, **{_DTYPE: dtype}, **more
        )


def load_auto_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    with quiet():
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def load_preprocessor(folder: Path, medium: Medium, trust_remote_code: bool) -> Any:
    auto_class = transformers.AutoImageProcessor if medium == "image" else transformers.AutoFeatureExtractor
    with quiet():
        return auto_class.from_pretrained(folder, trust_remote_code=trust_remote_code)


def load_pipeline(task: str, folder: Path, trust_remote_code: bool, dtype: Any, device: Any, **more: Any) -> Any:
    more = _attention(read_json(folder / "config.json").get("model_type")) | more
    with quiet():
        return transformers.pipeline(
            task, str(folder), device=device, trust_remote_code=trust_remote_code, model_kwargs=more, **{_DTYPE: dtype}
        )


def _attention(model_type: str | None) -> dict[str, Any]:
    """On transformers 4, ModernBERT takes flash-attn wherever that is installed, and then fails on a CPU."""
    return {"attn_implementation": "sdpa"} if model_type == "modernbert" else {}


def is_empty(tokenizer: Any) -> bool:
    """Without its files, transformers 5 makes a tokenizer of the special tokens alone."""
    return len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1


def no_tokenizer(name: str) -> ModelError:
    return ModelError(f"{name} has no tokenizer files. Pass tokenizer= with the model that it was trained from.")


def cause_of(error: Exception) -> str:
    """On one line, and without transformers' list of every model that it knows."""
    if isinstance(error, KeyError) and str(error).startswith("<class"):
        return "its architecture does not serve that task."
    return " ".join(str(error).partition("\nModel type should be")[0].split())


def save_network(network: Any, target: Path) -> None:
    """As one file, with the weights under the names that the model has in memory."""
    generation = network.generation_config if network.can_generate() else None
    try:
        if generation is not None:
            # save_pretrained refuses settings that many published models have, and that generate accepts.
            network.generation_config = transformers.GenerationConfig()
        network.save_pretrained(target, max_shard_size="1000GB", save_original_format=False)
    finally:
        if generation is not None:
            network.generation_config = generation
    if generation is not None:
        generation.to_json_file(target / "generation_config.json")
    _restore_sliding_window(network.config, target)


def _restore_sliding_window(config: Any, folder: Path) -> None:
    """transformers 4.57 halves EmbeddingGemma's window on each load, and saves the halved one."""
    if not getattr(config, "use_bidirectional_attention", False) or not getattr(config, "sliding_window", None):
        return
    saved = json.loads((folder / "config.json").read_bytes())
    if type(config).from_dict(dict(saved)).sliding_window != config.sliding_window:
        saved["sliding_window"] = 2 * (config.sliding_window - 1)
        (folder / "config.json").write_text(json.dumps(saved, indent=2), encoding="utf-8")
