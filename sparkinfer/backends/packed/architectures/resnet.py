"""ResNet, with basic or bottleneck blocks."""

from sparkinfer.backends.base import Unsupported
from sparkinfer.backends.packed.architectures.bert import base_name
from sparkinfer.backends.packed.architectures.vit import classifier
from sparkinfer.backends.packed.vision_blueprint import Convolution, ResidualBlock, ResidualNetwork, pooling_modes
from sparkinfer.models.spec import ModelSpec


def describe(spec: ModelSpec) -> ResidualNetwork:
    config, base, blocks = spec.config, base_name(spec, "resnet"), []
    if config["hidden_act"] != "relu":
        raise Unsupported(f"the packed backend's convolutions lack the activation {config['hidden_act']}")
    for stage, depth in enumerate(config["depths"]):
        for number in range(depth):
            block = f"{base}encoder.stages.{stage}.layers.{number}"
            stride = 2 if number == 0 and (stage or config["downsample_in_first_stage"]) else 1
            strides = [stride, 1]
            if config["layer_type"] == "bottleneck":
                strides = [stride, 1, 1] if config.get("downsample_in_bottleneck") else [1, stride, 1]
            branch = tuple(_convolution(f"{block}.layer.{place}", own) for place, own in enumerate(strides))
            shortcut = _convolution(f"{block}.shortcut", stride)
            blocks.append(ResidualBlock(branch, shortcut if f"{shortcut.name}.weight" in spec.weight_names else None))
    stem = _convolution(f"{base}embedder.embedder", 2)
    return ResidualNetwork(stem, tuple(blocks), pooling_modes(spec, "mean"), classifier(spec, "classifier.1"))


def _convolution(layer: str, stride: int) -> Convolution:
    return Convolution(f"{layer}.convolution", f"{layer}.normalization", stride)
