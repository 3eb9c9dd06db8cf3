"""Loading with transformers, in the same way on its versions 4 and 5."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from packaging.version import Version

from sparkinfer.models.card import Head

_DTYPE = "dtype" if Version(transformers.__version__) >= Version("4.56") else "torch_dtype"
_AUTO_CLASSES: dict[Head, str] = {
    "sequence": "AutoModelForSequenceClassification",
    "token": "AutoModelForTokenClassification",
    "span": "AutoModelForQuestionAnswering",
    "embedding": "AutoModel",
    "text": "AutoModelForSeq2SeqLM",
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


def load_network(folder: Path, head: Head, trust_remote_code: bool, dtype: Any, **more: Any) -> Any:
    auto_class = _AUTO_CLASSES[head]
    if head == "embedding" and load_config(folder, trust_remote_code).model_type in ("t5", "mt5", "umt5"):
        auto_class = "AutoModelForTextEncoding"
    with quiet():
        return getattr(transformers, auto_class).from_pretrained(
            folder, trust_remote_code=trust_remote_code, weights_only=True, **{_DTYPE: dtype}, **more
        )


def load_auto_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    with quiet():
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
