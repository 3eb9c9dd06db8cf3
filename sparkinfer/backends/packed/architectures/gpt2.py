"""GPT-2."""

from sparkinfer.backends.base import Unsupported
from sparkinfer.backends.packed.blueprint import (
    Attention,
    Blueprint,
    Embeddings,
    FeedForward,
    Norm,
    Stack,
    Vocabulary,
    activation,
)
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import ModelSpec


def describe(spec: ModelSpec) -> Blueprint:
    config = spec.config
    if spec.output is not Output.GENERATED_TOKENS:
        raise Unsupported("the packed backend runs GPT-2 only to generate")
    epsilon, head_size = config["layer_norm_epsilon"], config["n_embd"] // config["n_head"]
    scale = head_size**-0.5 if config["scale_attn_weights"] else 1.0
    layers: list[Attention | FeedForward] = []
    for number in range(config["n_layer"]):
        layer = f"transformer.h.{number}"
        layers += [
            Attention(
                norm=Norm(f"{layer}.ln_1", epsilon),
                projections=(f"{layer}.attn.c_attn",),
                output=f"{layer}.attn.c_proj",
                heads=config["n_head"],
                head_size=head_size,
                scale=scale / (number + 1) if config["scale_attn_by_inverse_layer_idx"] else scale,
                causal=True,
                transposed=True,
            ),
            FeedForward(
                norm=Norm(f"{layer}.ln_2", epsilon),
                expand=(f"{layer}.mlp.c_fc",),
                output=f"{layer}.mlp.c_proj",
                activation=activation(config["activation_function"]),
                transposed=True,
            ),
        ]
    embeddings = Embeddings(("transformer.wte", "lm_head"), positions="transformer.wpe")
    stack = Stack(embeddings, tuple(layers), norms_first=True, final_norm=Norm("transformer.ln_f", epsilon))
    return Blueprint(stack, vocabulary=Vocabulary(("lm_head", "transformer.wte")))
