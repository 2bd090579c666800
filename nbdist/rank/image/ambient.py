"""What decides a rank's next numbers besides its variables: random states and torch's switches."""

import pickle
import pkgutil
import random
import sys
from typing import Any

import torch

from nbdist.identity import context

_SWITCHES = (
    *(f"torch.backends.cudnn:{name}" for name in ("enabled", "benchmark", "deterministic")),
    "torch.backends.cuda:matmul.allow_fp16_reduced_precision_reduction",
    "torch.backends.cuda:matmul.allow_bf16_reduced_precision_reduction",
    "torch.backends:fp32_precision",
    "torch.backends.cuda:matmul.fp32_precision",
    *(f"torch.backends.cudnn:{part}fp32_precision" for part in ("", "conv.", "rnn.")),
    *(f"torch.backends.mkldnn:{part}fp32_precision" for part in ("matmul.", "conv.", "rnn.")),
)
_ATTENTION = ("flash", "mem_efficient", "math", "cudnn")


def read() -> bytes:
    device, numpy = context().device, sys.modules.get("numpy.random")
    state = {
        "python": random.getstate(),
        "numpy": numpy and numpy.get_state(legacy=False),
        "torch": torch.get_rng_state().tolist(),
        "cuda": torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None,
        "grad": torch.is_grad_enabled(),
        "dtype": torch.get_default_dtype(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "coarse": _coarse_precision(),
        "switches": {name: pkgutil.resolve_name(name) for name in _SWITCHES},
        "attention": {e: getattr(torch.backends.cuda, f"{e}_sdp_enabled")() for e in _ATTENTION},
    }
    return pickle.dumps(state)


def _coarse_precision() -> tuple[str, bool] | None:
    """torch's older switches, which refuse to be read once the newer ones have been mixed in."""
    try:
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    except RuntimeError:
        return None


def restore(data: bytes) -> None:
    state, device = pickle.loads(data), context().device
    _restore_switches(state)
    random.setstate(state["python"])
    if state["numpy"]:
        import numpy.random

        numpy.random.set_state(state["numpy"])
    torch.set_rng_state(torch.tensor(state["torch"], dtype=torch.uint8, device="cpu"))
    if state["cuda"] and device.type == "cuda":
        its = torch.tensor(state["cuda"], dtype=torch.uint8, device="cpu")
        torch.cuda.set_rng_state(its, device)


def _restore_switches(state: dict[str, Any]) -> None:
    """Only those that differ, since some warn or import much when they are set."""
    now = pickle.loads(read())
    torch.set_grad_enabled(state["grad"])
    torch.set_default_dtype(state["dtype"])
    if any(now[key] != state[key] for key in ("deterministic", "warn_only")):
        torch.use_deterministic_algorithms(state["deterministic"], warn_only=state["warn_only"])
    if state["coarse"] not in (None, now["coarse"]):
        torch.set_float32_matmul_precision(state["coarse"][0])
        _set("torch.backends.cudnn:allow_tf32", state["coarse"][1])
    for name, value in state["switches"].items():
        if pkgutil.resolve_name(name) != value:
            _set(name, value)
    for kernel, enabled in state["attention"].items():
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(enabled)


def _set(switch: str, value: Any) -> None:
    owner, _, attribute = switch.replace(":", ".").rpartition(".")
    setattr(pkgutil.resolve_name(owner), attribute, value)
