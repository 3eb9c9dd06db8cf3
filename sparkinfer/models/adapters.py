"""A PEFT adapter, merged into its base's weights once."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkinfer.errors import ModelError
from sparkinfer.models.outputs import Output

CONFIG_FILE = "adapter_config.json"
OUTPUT_OF_TASK = {
    "SEQ_CLS": Output.SEQUENCE_LOGITS,
    "TOKEN_CLS": Output.TOKEN_LOGITS,
    "QUESTION_ANS": Output.SPAN_LOGITS,
    "CAUSAL_LM": Output.GENERATED_TOKENS,
    "SEQ_2_SEQ_LM": Output.GENERATED_TOKENS,
    "FEATURE_EXTRACTION": Output.VECTOR,
}
"""By the `task_type` in an adapter's configuration."""

_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|token_adapter)(?=\.)")
_LAST_LAYER_OF_HEAD = re.compile(r"(classifier|score|(classifier|classification_head)\.out_proj)\.weight")


class Adapter:
    def __init__(self, name: str, folder: Path) -> None:
        try:
            import peft
        except ImportError as error:
            raise ModelError(f"{name} holds an adapter. Install sparkinfer's `peft` extra on the driver.") from error
        if not any(folder.glob("adapter_model.*")):  # peft would look for the folder on the Hub.
            raise ModelError(f"{name} has an {CONFIG_FILE}, but no adapter_model.safetensors. Save the adapter again.")
        self._name = name
        self._config = peft.PeftConfig.from_pretrained(str(folder))
        if self._config.is_prompt_learning:
            raise ModelError(f"The adapter of {name} is a learned prompt, which cannot be merged into the weights.")
        self._config.inference_mode = True
        self._weights = peft.load_peft_weights(str(folder), device="cpu")
        self.shapes: Mapping[str, Any] = {_WRAPPERS.sub("", key): value.shape for key, value in self._weights.items()}
        """Of the adapter's weights, by the names that they have in a network without it."""

    @property
    def label_count(self) -> int | None:
        """Of the head that the adapter brings. PEFT records it nowhere else."""
        return next((shape[0] for key, shape in self.shapes.items() if _LAST_LAYER_OF_HEAD.fullmatch(key)), None)

    def check_task(self, output: Output) -> None:
        """A sequence's head and a token's have the same weights, so nothing else would tell them apart."""
        trained_for = OUTPUT_OF_TASK.get(self._config.task_type)
        if trained_for and trained_for is not output and self.label_count:
            raise ModelError(
                f"The adapter of {self._name} was trained for {trained_for.value}, not for {output.value}. Use the "
                "factory for that task."
            )

    def merge_into(self, network: Any) -> Any:
        import peft

        names = {module: name for name, module in network.named_modules()}
        self._make_room_for_tokens(network, names)
        adapted = peft.get_peft_model(network, self._config)
        if strays := peft.set_peft_model_state_dict(adapted, self._weights).unexpected_keys:
            raise ModelError(
                f"The adapter of {self._name} was trained on another model than {type(network).__name__}, which has "
                f"no {strays[0]}. Use the factory for the task that it was trained on."
            )
        self._untie_adapted_embeddings(network)
        merged = adapted.merge_and_unload().eval()
        if (head := merged.get_output_embeddings()) and not head.weight.equal(merged.get_input_embeddings().weight):
            merged.config.tie_word_embeddings = False  # Or loading would put the one in place of the other.
        return merged

    def _make_room_for_tokens(self, network: Any, names: Mapping[Any, str]) -> None:
        if network.main_input_name != "input_ids":
            return
        table = network.get_input_embeddings()
        saved = self.shapes.get(f"{names.get(table)}.weight")
        if saved and saved[0] != len(table.weight):
            network.resize_token_embeddings(saved[0], mean_resizing=False)

    def _untie_adapted_embeddings(self, network: Any) -> None:
        """Merging into a table that two layers share would change the other layer too."""
        import torch

        head = network.get_output_embeddings()
        if head is not None and any(hasattr(layer, "lora_A") for layer in (head, network.get_input_embeddings())):
            head = getattr(head, "base_layer", head)
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
