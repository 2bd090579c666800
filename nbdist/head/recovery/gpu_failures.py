"""Says what became of ranks whose GPU has a sticky error."""

from __future__ import annotations

from collections.abc import Mapping

from nbdist.errors import Failure
from nbdist.head.hangs.messages import agree, fold, subject
from nbdist.protocol.recovery import Rescued


def describe(rescued: Mapping[int, Rescued], failures: Mapping[int, Failure]) -> str:
    def account(rank: int) -> tuple[str, str]:
        error, failure = rescued[rank].error, failures.get(rank)
        if failure and failure.line and error in failure.message:
            return error, f"at line {failure.line}"
        return error, "at a line that is not known"

    lines = [
        f"{subject(ranks)} {agree(ranks, 'has', 'have')} lost the GPU {when} ({error.rstrip('.')})."
        for (error, when), ranks in fold((rank, account(rank)) for rank in sorted(rescued)).items()
    ]
    cause = "CUDA cannot go on in a process after that. It reports late: the cause may be earlier."
    return "\n".join([*lines, cause]) if lines else ""
