"""Image files, and tiny vision models with random weights and the published models' processor settings."""

import io

import numpy as np
import transformers
from PIL import Image

from tests import tiny

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225], "resample": 3}
_CROPPED = {"size": {"shortest_edge": 224}, "crop_pct": 0.875, **_IMAGENET}
_STAGES = {"depths": [2, 1], "hidden_sizes": [16, 32]}
_FAMILIES = {
    "ViT": (SIZES | {"patch_size": 32}, "ViT", {"size": 224}),
    "Dinov2": (SIZES | {"patch_size": 42, "image_size": 126}, "Bit", {"size": {"shortest_edge": 256}, **_IMAGENET}),
    "ResNet": (_STAGES | {"embedding_size": 8}, "ConvNext", _CROPPED),
    "ConvNext": (_STAGES | {"num_stages": 2, "patch_size": 16}, "ConvNext", _CROPPED),
    "MobileViT": ({"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7}, "MobileViT", {"size": 72, "crop_size": 64}),
    "CLIP": ({"projection_dim": 24}, "CLIP", {}),
    "Siglip": ({}, "Siglip", {}),
}
"""The configuration, the processor's name, and its settings."""


def picture(seed=0, size=(120, 90)):
    colours = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(colours).resize(size)


def as_file(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def opened(content):
    return Image.open(io.BytesIO(content))


FILES = [as_file(picture(0), "JPEG"), as_file(picture(1, (77, 301))), as_file(picture(2, (640, 481)), "JPEG")]


def vision_model(folder, family, head="ForImageClassification", **changes):
    settings, processor, steps = _FAMILIES[family]
    if family in ("CLIP", "Siglip"):
        tokenizer = tiny.wordpiece(types=False)
        tokenizer.model_input_names = ["input_ids"]
        tokenizer.init_kwargs["model_input_names"] = ["input_ids"]
        tokenizer.save_pretrained(folder)
        text = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.sep_token_id, "max_position_embeddings": 64}
        settings = settings | {"text_config": SIZES | text, "vision_config": SIZES | {"patch_size": 32}}
    config = getattr(transformers, f"{family}Config")(num_labels=5, **settings | changes)
    network = tiny.randomize(getattr(transformers, family + head)(config))
    for name, values in network.state_dict().items():
        if name.endswith("running_var"):
            values.copy_(1 + network.state_dict()[name.replace("running_var", "bias")].abs())
        elif name.endswith("running_mean"):
            values.copy_(network.state_dict()[name.replace("running_mean", "bias")].flip(0))
    network.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessor")(**steps).save_pretrained(folder)
    return folder
