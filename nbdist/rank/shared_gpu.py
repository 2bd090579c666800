"""Explains the errors of code that takes the local rank for a GPU's number, where they differ."""

import re

# From CUDA and HIP, torch.cuda, torch.load, and Lightning.
_NO_SUCH_GPU = re.compile(
    r"invalid device ordinal|Invalid device id|but torch\.cuda\.device_count\(\) is"
    r"|But your machine only has"
)
_ADVICE = (
    "Ranks share GPUs here, so there is not a GPU for each local rank. Use `device`. For code that "
    'reads LOCAL_RANK, first run: import os; os.environ["LOCAL_RANK"] = str(device.index)\n'
    "Lightning then takes devices=GPUS, num_nodes=world_size // GPUS."
)

in_use = False  # on this rank's node


def advice(message: str) -> str:
    return _ADVICE if in_use and _NO_SUCH_GPU.search(message) else ""
