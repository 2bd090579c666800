"""Decides which models a failure has left with their parts on different steps. Pure."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from nbdist.head.hangs.messages import fold
from nbdist.head.recovery.drift import listed
from nbdist.protocol.recovery import TornModel
from nbdist.protocol.snapshots import GO_BACK
from nbdist.protocol.standing import ByRank, Standing, mismatch
from nbdist.text.ranges import format_ranges, name_ranks


def find(
    of_ranks: Mapping[int, Mapping[str, Standing]], sound: Collection[int]
) -> Iterator[TornModel]:
    """From the ranks that ran the cell. The `sound` ones may have a step's whole gradients."""
    for key, reported in by_model(of_ranks).items():
        for parts, spread in {
            (each.parts, each.spread) for each in reported.values() if each.alive
        }:
            members = [r for r in spread if r in of_ranks] or [
                r for r in reported if reported[r].cut
            ]
            model = {rank: reported.get(rank, Standing(parts, spread)) for rank in members}
            # What some ranks have deleted is only kept by a traceback on the others.
            if all(each.alive for each in model.values()) and mismatch(model):
                behind = _one_behind(model) & set(sound) if parts != "replicas" else frozenset()
                names = frozenset(name for each in model.values() for name in each.names)
                yield TornModel(key, parts, tuple(members), behind, names)


def by_model(of_ranks: Mapping[int, Mapping[str, Standing]]) -> dict[str, ByRank]:
    models: dict[str, dict[int, Standing]] = defaultdict(dict)
    for rank in sorted(of_ranks):
        for key, standing in of_ranks[rank].items():
            models[key][rank] = standing
    return dict(models)


def _one_behind(model: ByRank) -> frozenset[int]:
    """The ranks whose next optimizer step would mend the model."""
    steps, _ = latest = max(each.progress for each in model.values())
    if any(each.cut or each.progress < (steps - 1, 0) for each in model.values()):
        return frozenset()
    return frozenset(rank for rank, each in model.items() if each.progress < latest)


def describe(models: Collection[ByRank]) -> str:
    named: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for model in models:
        names = (name for each in model.values() for name in each.names)
        named[_cause(model)].update(dict.fromkeys(names))
    unnamed = ["a model that no variable leads to"]
    return "\n".join(
        f"{cause.format(listed(list(names) or unnamed))} They cannot be used, and raise, until "
        f"you mend that, load a checkpoint or build them again. With a snapshot or a save, "
        f"{GO_BACK}.{cure}"
        for (cause, cure), names in named.items()
    )


def _cause(model: ByRank) -> tuple[str, str]:
    parts = next(iter(model.values())).parts
    if cut := [
        r for r, each in model.items() if each.cut and not (each.rewritten and each.renewed)
    ]:
        where = name_ranks(cut)
        return f"A step was cut short on {where}, so the values of {{}} may be partly updated.", ""
    steps = fold((rank, each.steps) for rank, each in model.items())
    if len({each.progress for each in model.values()}) == 1:
        epochs = fold((r, " and ".join(map(str, e.epochs)) or "none") for r, e in model.items())
        where = ", ".join(f"{epoch} on {name_ranks(ranks)}" for epoch, ranks in epochs.items())
        return f"The {parts} of {{}} have schedulers on different steps: {where}.", ""
    where = ", ".join(f"{n} on {name_ranks(ranks)}" for n, ranks in steps.items())
    cause = f"The {parts} of {{}} have taken different numbers of optimizer steps"
    cause += f" in the failed cell: {where}."
    if late := [rank for rank, each in model.items() if each.late]:
        half = f"Only some optimizers of {{}} have taken the last step on {name_ranks(late)}."
        cause = half if len(steps) == 1 else f"{cause} {half.format('theirs')}"
    behind = _one_behind(model)
    if not behind or not all(model[rank].may_step for rank in behind):
        return cause, ""
    return cause, (
        f"\nOnly {name_ranks(behind)} kept that step's gradients. If the backward pass had ended, "
        f"run the rest of the step in a cell with --ranks {format_ranges(behind)}."
    )
