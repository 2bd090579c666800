"""The private names of transformers that nbdist uses."""

import sys
from typing import Any


def _module() -> Any:
    return sys.modules.get("transformers.modeling_utils")


def is_model(kind: type) -> bool:
    return issubclass(kind, getattr(_module(), "PreTrainedModel", ()))


def register(model: Any) -> None:
    """As its constructor does. Without that it gives no hidden states, and no router's logits."""
    if (registry := getattr(_module(), "_CAN_RECORD_REGISTRY", None)) is not None:
        registry[str(type(model)) if type(registry) is dict else model] = model._can_record_outputs
