"""A PEFT adapter that lies beside its base weights, merged into them once."""

from pathlib import Path
from typing import Any

from sparkinfer.errors import ModelError

CONFIG_FILE = "adapter_config.json"


def merge(name: str, network: Any, folder: Path) -> tuple[Any, set[str]]:
    """The network with the adapter applied, and the names of the weights that the adapter supplied whole."""
    try:
        import peft
    except ImportError as error:
        raise ModelError(f"{name} holds an adapter. Install sparkinfer's `peft` extra on the driver.") from error
    config = peft.PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning:
        raise ModelError(f"The adapter of {name} is a learned prompt, which cannot be merged into the weights.")
    config.inference_mode = True
    adapted = peft.get_peft_model(network, config)
    weights = peft.load_peft_weights(str(folder), device="cpu")
    supplied = {key.removeprefix("base_model.model.") for key in weights}
    if strays := peft.set_peft_model_state_dict(adapted, weights).unexpected_keys:
        raise ModelError(
            f"The adapter of {name} was trained on another model than {type(network).__name__}, which has no "
            f"{strays[0]}. Use the factory for the task that it was trained on."
        )
    return adapted.merge_and_unload().eval(), supplied
