"""What the adapters raise on a torch that lacks something private which nbdist needs."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


class TorchIncompatible(Exception):
    """Its text says why. Whoever catches it gives up one feature, and tells the user."""


def adapter(function: Callable[P, T]) -> Callable[P, T]:
    """For a function in which a missing name or a wrong signature means that torch has changed."""

    @wraps(function)
    def adapted(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (AttributeError, TypeError) as error:
            raise TorchIncompatible(
                f"torch {torch.__version__} has changed a private name that nbdist needs ({error})"
            ) from error

    return adapted
