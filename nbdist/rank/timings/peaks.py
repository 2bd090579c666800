"""The most memory that a rank holds from some moment on."""

import re
from pathlib import Path

import torch

from nbdist.system.files import read_text
from nbdist.timings.tracing.activity import PeakMemory

_RESET_PEAK_RSS = "5"  # see proc(5)


class Peaks:
    """Resets the peaks that Linux and torch keep, which miss nothing and cost nothing."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None
        if self._gpu:
            torch.cuda.reset_peak_memory_stats(self._gpu)
        try:
            Path("/proc/self/clear_refs").write_text(_RESET_PEAK_RSS)
            self._knows_cpu = True
        except OSError:  # as in some sandboxes
            self._knows_cpu = False

    def read(self) -> PeakMemory:
        peak = re.search(r"VmHWM:\s*(\d+) kB", read_text(Path("/proc/self/status")))
        return PeakMemory(
            cpu=int(peak[1]) * 1024 if peak and self._knows_cpu else None,
            gpu=torch.cuda.max_memory_allocated(self._gpu) if self._gpu else None,
        )
