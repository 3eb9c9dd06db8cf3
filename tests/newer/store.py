"""Makes `transformers5.tar.xz`. With transformers 5, run `python -m tests.newer.store` in the repository's root."""

import json
import tarfile
import tempfile
from pathlib import Path

import transformers

from tests import tiny
from tests.helpers import generate, pipeline
from tests.test_generation import continuations

TEXTS = tiny.SENTENCES[:4]
ROTATION = {"rope_type": "linear", "factor": 2.0, "rope_theta": 30.0}
SMALL = {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 16, "bos_token_id": 0, "eos_token_id": 2}


def causal(folder, family, **config):
    tiny.encoder(folder, family, "causal", **SMALL | config)
    return continuations(folder, TEXTS, max_new_tokens=8)


def unscaled_t5(folder):
    """As flan-t5: an output layer of its own, and no scaling before it. Beam search shows a wrong scale."""
    tiny.translator(folder, "t5", num_beams=3)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    network.config.scale_decoder_outputs = False
    network.lm_head.weight = type(network.lm_head.weight)(network.lm_head.weight.flip(1) * 0.3)
    network.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=["<s>"]).save_pretrained(folder)
    return generate(folder, TEXTS, max_new_tokens=8)


def modernbert(folder):
    rotations = {
        kind: {"rope_type": "default", "rope_theta": theta}
        for kind, theta in (("full_attention", 30.0), ("sliding_attention", 5.0))
    }
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2)
    tiny.encoder(folder, "modernbert", "sequence", rope_parameters=rotations, **ids)
    return pipeline("text-classification", folder)(TEXTS)


def main():
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        expected = {
            "llama": causal(root / "llama", "llama", rope_parameters=ROTATION),
            "mistral": causal(
                root / "mistral", "mistral", rope_parameters={"rope_type": "default", "rope_theta": 30.0}
            ),
            "gpt_neox": causal(root / "gpt_neox", "gpt_neox", rope_parameters=ROTATION),
            "t5": unscaled_t5(root / "t5"),
            "modernbert": modernbert(root / "modernbert"),
        }
        (root / "expected.json").write_text(json.dumps(expected))
        with tarfile.open(Path(__file__).with_name("transformers5.tar.xz"), "w:xz") as archive:
            archive.add(root, ".")


if __name__ == "__main__":
    main()
