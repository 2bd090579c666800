"""Puts a heal into words: what was replaced, what was kept, and what is suspect. Pure."""

from collections.abc import Mapping, Sequence

from nbdist.errors import Failure
from nbdist.head.hangs.messages import agree, aside, bounded, fold, subject
from nbdist.protocol.recovery import Rescued, StepFate, Suspect
from nbdist.text.ranges import name_ranks

_MOST_NAMES = 20
_STEP_FATES = {
    StepFate.NONE_RAN: "No torch.optim step ran on it.",
    StepFate.RAN: "With --safe-steps off an optimizer step ran on it, so the weights are suspect.",
    StepFate.CUT: "It was part of an optimizer step, so the weights may be partly updated.",
}


def describe_lost_gpus(rescued: Mapping[int, Rescued], failures: Mapping[int, Failure]) -> str:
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


def describe_suspects(suspects: Mapping[int, Suspect]) -> str:
    """A GPU runs what is queued behind an aborted kernel, on whatever that left in its tensor."""
    sentences = []
    for suspect, ranks in fold(sorted(suspects.items())).items():
        start = suspect.where.partition(",")[0] or "there"
        sentences.append(
            f"On {name_ranks(ranks)}, {suspect.call}{aside(suspect.where + suspect.during)} was "
            f"aborted. Its result is suspect, and so is all that the GPU computed from {start} on: "
            f"compute that again. {_STEP_FATES[suspect.step]}"
        )
    return bounded(sentences)


def describe_heal(
    empty: Sequence[int],
    survivors: Sequence[int],
    stale: str,
    rescued: Mapping[int, Rescued],
    intact: bool,
) -> str:
    rebuilt = "The process groups were rebuilt."
    if stale:
        rebuilt = (
            f"The process groups could not be rebuilt in place: {stale}.\nMake your subgroups, "
            "device meshes and DDP or FSDP wrappers again."
        )
    if not empty:
        return f"{rebuilt} {describe_variables(intact)}"
    sentences = [
        f"{subject(ranks)} {agree(ranks, 'was', 'were')} replaced{fate}."
        for fate, ranks in fold((rank, _fate(rescued.get(rank))) for rank in empty).items()
        for fate in [fate or agree(ranks, " and is empty", " and are empty")]
    ]
    if survivors:
        sentences.append(f"{subject(survivors)} kept {agree(survivors, 'its', 'their')} variables.")
    return " ".join([*sentences, rebuilt])


def describe_replaced(new: Sequence[int]) -> str:
    """All that is left to say of a heal when the variables are restored after it."""
    replaced = f"{subject(new)} {agree(new, 'was', 'were')} replaced. " if new else ""
    return f"{replaced}The process groups were rebuilt."


def describe_variables(intact: bool) -> str:
    return f"Your variables {'are intact' if intact else 'are kept, but see below'}."


def describe_late_aborts(ranks: Sequence[int]) -> str:
    return (
        f"On {name_ranks(ranks)}, NCCL's abort had not returned by its deadline and was left "
        "running. The GPU may still be busy, or a CUDA graph holds a collective: capture it again."
    )


def _fate(rescued: Rescued | None) -> str:
    def listed(names: Sequence[str]) -> str:
        more = len(names) - _MOST_NAMES
        return ", ".join(names[:_MOST_NAMES]) + f" and {more} more" * (more > 0)

    if rescued is None or not (rescued.kept or rescued.lost):
        return ""
    kept = f"; carried over from the CPU: {listed(rescued.kept)}" if rescued.kept else ""
    lost = f"; lost, as on the GPU or not to be copied: {listed(rescued.lost)}"
    return kept + lost * bool(rescued.lost)
