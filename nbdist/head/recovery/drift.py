"""Puts into words what differs between ranks that should not, and the lines that mend it. Pure."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nbdist.head.hangs.messages import bounded, fold
from nbdist.head.recovery import kinship, replicas
from nbdist.head.recovery.replicas import Family, Unit
from nbdist.protocol.replicas import Difference, Holdings, Members
from nbdist.protocol.snapshots import GO_BACK
from nbdist.text.ranges import format_ranges, name_ranks
from nbdist.text.table import group_by
from nbdist.text.units import count

_MOST_NAMES = 20


@dataclass
class Repair:
    """Replicas that differ, and have a good copy among them."""

    family: Family
    unit: Unit
    source: int
    names: list[str]
    odd: list[int]  # the ranks that differ from the source
    gap: Difference | None = None  # in what `example` gives

    def example(self) -> tuple[str, int, list[str]]:
        """A variable, a rank, and the labels of the parts that differ there."""
        each = ((name, rank) for name in self.names for rank in self.odd)
        found = ((name, rank, self.unit.unlike(name, self.source, rank)) for name, rank in each)
        return next(each for each in found if each[2])

    def into(self) -> Members:
        """The ranks to name, where torch does not tell `sync` how far to copy."""
        others = tuple(rank for rank in self.unit.copies if rank != self.source)
        return () if self.unit.declared else others


def find(
    holdings: Mapping[int, Holdings], raised: Collection[int] = ()
) -> tuple[list[str], list[Repair]]:
    """Sentences about what no copy can mend, and the repairs in the order to make them."""
    sentences: list[str] = []
    repairs: list[Repair] = []
    for family in replicas.families(holdings, raised):
        if not all(holdings[rank].marked & family.models for rank in family.histories):
            sentences += _describe_steps(family)
        sentences += _describe_hopeless(family)
        for model in sorted(family.models):
            sentences += _describe_doubt(model, family, holdings)
        found = filter(None, (_repair(family, unit) for unit in family.units.values()))
        # A line also copies what its source shares with further ranks, so the best goes first.
        repairs += sorted(found, key=lambda each: family.merit[each.source], reverse=True)
    return list(dict.fromkeys(sentences)), repairs


def _repair(family: Family, unit: Unit) -> Repair | None:
    if not (unit.differs() and unit.fits()) or (source := family.source(unit)) is None:
        return None
    pairs = [(n, r) for n in unit.names() for r in unit.copies if unit.unlike(n, source, r)]
    names, odd = list(dict.fromkeys(name for name, _ in pairs)), {rank for _, rank in pairs}
    return Repair(family, unit, source, names, sorted(odd)) if pairs else None


def _describe_steps(family: Family) -> Iterable[str]:
    names = listed(family.names())
    optimized = all(any(each.optimized for each in own) for own in family.histories.values())
    # Stages need not have as many optimizers, and then their sums differ.
    turns = {n for own in family.histories.values() for each in own for n in each.turns}
    is_level = len(turns) == 1 or family.common_steps(family.histories)
    if optimized and not family.spreads and not is_level:
        yield (
            f"The ranks stopped on different optimizer steps of {names}: in this cell, "
            f"{_steps(family, family.histories)}. Those ranks are not known to hold replicas of "
            "each other, so no copy between them can undo that."
        )


def _steps(family: Family, ranks: Iterable[int]) -> str:
    by_step = fold((rank, family.step(rank)) for rank in ranks)
    return ", ".join(f"{count(step, 'step')} on {name_ranks(r)}" for step, r in by_step.items())


def _describe_hopeless(family: Family) -> Iterable[str]:
    spoiled: list[int] = []
    for unit in family.units.values():
        names, ranks = listed(unit.names()), name_ranks(unit.copies)
        if not unit.fits():
            yield f"The shapes in {names} differ between {ranks}. Build that again on all of them."
        elif family.spoiled.keys() >= unit.copies.keys():
            spoiled += unit.copies
        elif unit.differs() and not family.usable(unit.copies):
            yield (
                f"The replicas of {names} on {ranks} differ, and none has finished its optimizer "
                f"step. Only a checkpoint can undo that: {GO_BACK}."
            )
    if spoiled:
        yield (
            f"{_describe_spoiled(family, sorted(set(spoiled)))} No rank has a finite replica, so "
            f"only a checkpoint can undo that: {GO_BACK}."
        )


def _describe_spoiled(family: Family, ranks: Sequence[int]) -> str:
    name, part = family.spoiled[ranks[0]]
    alike = [rank for rank in ranks if family.spoiled[rank][1].label == part.label]
    others = [rank for rank in ranks if rank not in alike]
    more = f", and other values are not finite on {name_ranks(others)}" if others else ""
    what = "NaN" if part.nans else "inf"
    return f"In {name}, {part.label} holds {what} on {name_ranks(alike)}{more}."


def _describe_doubt(model: str, family: Family, holdings: Mapping[int, Holdings]) -> Iterable[str]:
    ranks = kinship.in_doubt(replicas.histories_of(model, holdings))
    if ranks and not any(unit.declared for unit in family.units.values()):
        yield (
            f"On {name_ranks(ranks)}, {model} was equal before this cell and is not now. Nothing "
            "else shows that it is meant to be, as shards that were built with one seed begin "
            "equal too. If it is, sync it from a rank that you trust."
        )


def describe(sentences: Sequence[str], repairs: Sequence[Repair], world_size: int) -> str:
    lines = [bounded(sentences)] if sentences else []
    for (source, into), same in group_by(repairs, lambda r: (r.source, r.into())).items():
        names = list(dict.fromkeys(name for each in same for name in each.names))
        odd = sorted({rank for each in same for rank in each.odd})
        good = {rank for each in same for rank in each.unit.copies}.difference(odd)
        details = " ".join(dict.fromkeys(detail for each in same[:3] for detail in _details(each)))
        # Without --into, what torch does not keep equal goes to all ranks or to none.
        is_plain = not any(unit.declared for each in same for unit in each.family.units.values())
        everywhere = is_plain and len(into) == world_size - 1
        flag = f" --into {format_ranges(into)}" if into and not everywhere else ""
        lines += [
            f"The replicas differ: {listed(names)} on {name_ranks(odd)} against "
            f"{name_ranks(good)}. {details} To overwrite them with rank {source}'s:",
            f"  %nbdist sync {' '.join(map(_quoted, names))} --rank {source}{flag}",
        ]
    return "\n".join(lines)


def _details(repair: Repair) -> Iterable[str]:
    family, (name, rank, labels) = repair.family, repair.example()
    if spoiled := [each for each in repair.odd if each in family.spoiled]:
        yield _describe_spoiled(family, spoiled)
    if gap := repair.gap:
        amount = f"{'up to' if gap.exact else 'at least'} {gap.amount:.3g}"
        yield f"In {name}, {gap.label} differs by {amount} on rank {rank}."
    elif not spoiled:
        of_optimizer = "the state or the rate of " * labels[0].startswith("parameter ")
        yield f"In {name}, {of_optimizer}{labels[0]} differs on rank {rank}."
    ranks = sorted([repair.source, *repair.odd])
    steps = fold((r, max(each.steps for each in family.histories[r])) for r in ranks)
    if len(steps) > 1 and all(each.optimized for each in family.histories[repair.source]):
        taken = ", ".join(f"step {step} on {name_ranks(on)}" for step, on in steps.items())
        yield f"They stopped on different steps: {taken}."


def _quoted(name: str) -> str:
    """A magic's line is split as a shell's is."""
    return f'"{name}"' if "'" in name else name


def listed(names: Sequence[str]) -> str:
    if (more := len(names) - _MOST_NAMES) > 0:
        names = [*names[:_MOST_NAMES], f"{more} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
