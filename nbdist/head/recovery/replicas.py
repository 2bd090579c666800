"""Compares what the ranks say of their models after a failure, and chooses whom to copy. Pure."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from nbdist.head.recovery import kinship
from nbdist.protocol.replicas import History, Holdings, Members, Part

Copy = dict[str, list[Part]]  # one rank's parts, by the name of the variable


@dataclass
class Unit:
    """Parts of a model and its optimizers that the same ranks should agree on."""

    declared: bool  # by torch, rather than by what the ranks' histories show
    copies: dict[int, Copy] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))

    def names(self) -> list[str]:
        return list(dict.fromkeys(name for copy in self.copies.values() for name in copy))

    def unlike(self, name: str, one: int, other: int) -> list[str]:
        """The labels of a variable's parts that differ, if both ranks have that variable."""
        ours = {part.label: part.checksum for part in self.copies[one].get(name, ())}
        theirs = self.copies[other].get(name, ())
        return [part.label for part in theirs if ours and ours.get(part.label) != part.checksum]

    def camps(self) -> dict[int, object]:
        return {
            rank: tuple(part.checksum for name in sorted(copy) for part in copy[name])
            for rank, copy in self.copies.items()
        }

    def differs(self) -> bool:
        for name in self.names():
            held = (copy[name] for copy in self.copies.values() if name in copy)
            if len({tuple(part.checksum for part in parts) for parts in held}) > 1:
                return True
        return False

    def fits(self) -> bool:
        """Whether the copies have the same shapes."""
        layouts: dict[str, set[object]] = defaultdict(set)
        for copy in self.copies.values():
            for name, parts in copy.items():
                layouts[name].add(tuple((part.label, part.layout) for part in parts))
        return all(len(each) == 1 for each in layouts.values())


@dataclass
class Family:
    """Models that share an optimizer, with their optimizers and schedulers."""

    models: set[str] = field(default_factory=set)
    units: dict[tuple[bool, Members], Unit] = field(default_factory=dict)
    histories: dict[int, list[History]] = field(default_factory=lambda: defaultdict(list))
    spreads: set[Members] = field(default_factory=set)  # the ranks over which each shard is spread
    spoiled: dict[int, tuple[str, Part]] = field(default_factory=dict)  # a part that is not finite
    merit: dict[int, tuple[float, ...]] = field(default_factory=dict)  # as a source

    def names(self) -> list[str]:
        return list(dict.fromkeys(name for unit in self.units.values() for name in unit.names()))

    def step(self, rank: int) -> int:
        """Shards must have taken the same steps in all. Other groups may have begun apart."""
        own = self.histories[rank]
        return max(each.steps if self.spreads else each.steps_in_cell for each in own)

    def usable(self, ranks: Iterable[int]) -> list[int]:
        """Those that can be copied from, the best first. A doubtful one only if all are."""
        whole = (rank for rank in ranks if not any(each.torn for each in self.histories[rank]))
        finite = [rank for rank in whole if rank not in self.spoiled]
        trusted = [r for r in finite if not any(each.distrusted for each in self.histories[r])]
        return sorted(trusted or finite, key=self.merit.__getitem__, reverse=True)

    def common_steps(self, ranks: Collection[int]) -> set[int]:
        """The steps on which every unit among these ranks has a copy."""
        units = (unit for unit in self.units.values() if unit.copies.keys() & set(ranks))
        held = ({self.step(r) for r in self.usable(u.copies) or u.copies} for u in units)
        return set.intersection(*held)

    def source(self, unit: Unit) -> int | None:
        """The best rank on a step that all other shards or stages can be brought to."""
        usable = self.usable(unit.copies)
        around = next((each for each in self.spreads if unit.copies.keys() & set(each)), None)
        common = self.common_steps(around or self.histories.keys())
        if around and not common:
            return None
        return next((r for r in usable if self.step(r) in common), next(iter(usable), None))


def families(holdings: Mapping[int, Holdings], raised: Collection[int] = ()) -> list[Family]:
    by_model = _join_models(holdings)
    kin = {model: kinship.kin(histories_of(model, holdings)) for model in by_model}
    for rank, held in sorted(holdings.items()):
        for model, history in held.histories.items():
            by_model[model].histories[rank].append(history)
        for name, parts in sorted(held.parts.items(), key=lambda each: each[0] not in by_model):
            for part in parts:
                family = by_model.get(part.model)
                if family and part.is_buffer:  # it may differ between replicas, even in its shape
                    if part.nans:
                        family.spoiled.setdefault(rank, (name, part))
                elif family:
                    key = bool(part.members), part.members or kin[part.model][rank]
                    if key not in family.units:
                        family.units[key] = Unit(bool(part.members))
                    family.units[key].copies[rank][name].append(part)
                    if part.sharded:
                        family.spreads.add(part.spread)
    found = list({id(each): each for each in by_model.values()}.values())
    for family in found:
        _judge(family, holdings, raised)
    return found


def histories_of(model: str, holdings: Mapping[int, Holdings]) -> dict[int, History]:
    return kinship.of(model, {rank: each.histories for rank, each in holdings.items()})


def _join_models(holdings: Mapping[int, Holdings]) -> dict[str, Family]:
    names = (name for rank in sorted(holdings) for name in holdings[rank].histories)
    by_model = {name: Family({name}) for name in names}
    for parts in (parts for held in holdings.values() for parts in held.parts.values()):
        joined = {part.model for part in parts} - {""}
        if len(joined) > 1:
            family = Family({model for each in joined for model in by_model[each].models})
            by_model.update(dict.fromkeys(family.models, family))
    return by_model


def _judge(family: Family, holdings: Mapping[int, Holdings], raised: Collection[int]) -> None:
    agreeing = dict.fromkeys(family.histories, 1.0)
    for unit in family.units.values():
        camps, differs = unit.camps(), unit.differs()
        sizes = Counter(camps.values())
        for rank, copy in unit.copies.items():
            agreeing[rank] = min(agreeing[rank], sizes[camps[rank]] / len(camps))
            for name, part in ((name, part) for name, parts in copy.items() for part in parts):
                # An infinity that all replicas share may be a mask.
                if part.nans or (part.infinities and differs and _is_its_own(unit, name, part)):
                    family.spoiled.setdefault(rank, (name, part))
    for rank, own in family.histories.items():
        family.merit[rank] = (
            not any(each.uneven for each in own),
            sum(each.steps for each in own),
            sum(each.epoch for each in own),
            # A model with no optimizer, such as a moving average, follows the others.
            sum(each.steps_in_cell for each in holdings[rank].histories.values() if each.optimized),
            agreeing[rank],
            rank not in raised,  # such a rank has left out the rest of the cell
            all(each.unchanged for each in own),
            -rank,
        )


def _is_its_own(unit: Unit, name: str, part: Part) -> bool:
    return any(name in copy and part not in copy[name] for copy in unit.copies.values())
