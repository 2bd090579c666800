"""Decides which rank each variable of a refill comes from, if from any. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from nbdist.head.lineage import Legacy
from nbdist.head.recovery import kinship, replicas
from nbdist.protocol.replicas import Holdings, Variable
from nbdist.text.ranges import name_ranks

_BUILD = "it must be built again"


@dataclass(frozen=True)
class Wish:
    """What the user has asked for."""

    names: Sequence[str]
    source: int | None
    overwrite: bool
    force: bool


@dataclass
class RefillPlan:
    """For one rank."""

    sources: dict[str, int] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)  # with the reason
    kept: list[str] = field(default_factory=list)  # it has them already
    overwritten: list[str] = field(default_factory=list)
    doubtful: list[str] = field(default_factory=list)  # copied on the user's word alone


def variable_of(expression: str) -> str:
    return expression.partition(".")[0].partition("[")[0]


def _heirs(
    model: str, target: int, legacy: Legacy, holdings: Mapping[int, Holdings]
) -> Sequence[int]:
    """The ranks whose plain module is a replica of the target's."""
    if model in legacy.heirs:
        return legacy.heirs[model]
    histories = replicas.histories_of(model, holdings)
    if own := histories.get(target):
        same = [rank for rank, each in histories.items() if each.sample == own.sample]
        return [*same, *kinship.kin(histories)[target]]
    # Nothing is known of the rank's own, so only a model that all others agree on will do.
    others = [rank for rank, each in holdings.items() if rank != target and each.histories]
    agreed = len({each.sample for each in histories.values()}) == 1
    is_enough = len(histories) == len(others) and (len(others) > 1 or not legacy.died)
    return others if agreed and is_enough else ()


def beyond_refill(target: int, legacy: Legacy, holdings: Mapping[int, Holdings]) -> list[str]:
    """The models and optimizers of a dead rank that others have too, but cannot give it."""
    heirs = cache(lambda model: _heirs(model, target, legacy, holdings))
    had: dict[str, None] = {}
    given = set()
    for rank, held in sorted(holdings.items()):
        for name, parts in held.parts.items():
            models = {part.model for part in parts} - {""}
            spreads = {part.spread for part in parts if part.members}
            is_new = any(held.histories[each].before is None for each in models) and not spreads
            if is_new or models & legacy.heirs.keys() or any(target in each for each in spreads):
                had[name] = None
            if all(
                target in part.members and not part.sharded
                if part.members
                else rank in heirs(part.model)
                for part in parts
                if not part.is_buffer
            ):
                given.add(name)
    return [name for name in had if name not in given]


class Planner:
    def __init__(
        self,
        wish: Wish,
        variables: Mapping[int, Mapping[str, Variable]],
        holdings: Mapping[int, Holdings],
        donors: Sequence[int],  # the ranks that may be copied from, those that were replaced last
    ) -> None:
        self._wish, self._variables, self._holdings = wish, variables, holdings
        self._donors = donors
        self._families = replicas.families(holdings)

    def plan(self, target: int, legacy: Legacy) -> RefillPlan:
        wish, own, plan = self._wish, self._variables[target], RefillPlan()
        donors = self._rank_donors(target, legacy)
        asked = donors if wish.source is None else [wish.source]
        for name in self._wanted(target, legacy, asked):
            holders = [rank for rank in asked if name in self._variables[rank]]
            # The others of its bundle decide first, so that all come from the same rank.
            with_it = {
                plan.sources.get(n) for r in holders for n in self._variables[r][name].bundle
            }
            holders.sort(key=lambda rank: rank not in with_it)
            source = next(
                (r for r in holders if not self._objection(name, r, target, legacy)), None
            )
            if name in own and not self._may_overwrite(own[name], source):
                plan.kept.append(name)
            elif source is not None:
                plan.sources[name] = source
            else:
                plan.refused[name] = self._explain(name, holders[0], target, legacy, donors)
        self._keep_bundles_whole(plan, own)
        plan.overwritten = [name for name in plan.sources if name in own]
        plan.doubtful = [
            name
            for name, source in plan.sources.items()
            if not self._is_replica(self._variables[source][name], source, target, legacy)
        ]
        for model in legacy.heirs if not wish.names else ():
            root = variable_of(model)
            if not any(root in each for each in self._variables.values()):
                plan.refused[root] = f"no other rank has it, so {_BUILD}"
        return plan

    def _rank_donors(self, target: int, legacy: Legacy) -> list[int]:
        """The best first: a replica of most of its models, finite, and on the right step."""
        donors = [rank for rank in self._donors if rank != target]
        alike = {
            rank: sum(
                self._is_replica(each, rank, target, legacy)
                for each in self._variables[rank].values()
                if each.models or each.members is not None
            )
            for rank in donors
        }
        chosen: Counter[int] = Counter()
        for family in self._families:
            for unit in family.units.values():
                best = family.source(unit)
                camps = unit.camps()
                chosen.update(r for r in camps if best is not None and camps[r] == camps[best])
        return sorted(donors, key=lambda rank: (-alike[rank], -chosen[rank]))

    def _wanted(self, target: int, legacy: Legacy, asked: Sequence[int]) -> list[str]:
        if self._wish.names:
            return list(dict.fromkeys(self._wish.names))
        # What is ordinary comes from one rank. Others add the models and groups that are its.
        wanted = dict.fromkeys(self._variables[asked[0]])
        for rank in asked[1:]:
            for name, each in self._variables[rank].items():
                is_its = target in (each.members or each.groups or ())
                if is_its or each.models & legacy.heirs.keys():
                    wanted[name] = None
        return list(wanted)

    def _may_overwrite(self, own: Variable, source: int | None) -> bool:
        # Another --rank corrects an earlier refill.
        corrects = self._wish.source is not None and own.given_by not in (None, source)
        return self._wish.overwrite or (corrects and source is not None)

    def _objection(self, name: str, source: int, target: int, legacy: Legacy) -> str:
        variable, wish = self._variables[source][name], self._wish
        if variable.refusal:
            return variable.refusal
        if variable.groups is not None and target not in variable.groups:
            return f"it holds a process group without rank {target}"
        if variable.non_member:
            others = (each[name] for each in self._variables.values() if name in each)
            if name in legacy.groups or any(target in (each.groups or ()) for each in others):
                return f"it stands for a process group that rank {source} is not in"
        if wish.force and wish.source is not None:
            return ""
        if self._is_replica(variable, source, target, legacy):
            return ""
        if wish.source is not None and not self._is_foreign(variable, source, target, legacy):
            return ""
        return f"rank {source}'s is not known to be a replica of rank {target}'s"

    def _is_replica(self, variable: Variable, source: int, target: int, legacy: Legacy) -> bool:
        if variable.members is not None and target not in variable.members:
            return False
        return all(
            source in _heirs(model, target, legacy, self._holdings) for model in variable.models
        )

    def _is_foreign(self, variable: Variable, source: int, target: int, legacy: Legacy) -> bool:
        """Whether there is evidence that it is another shard or stage, and not just none for it."""
        if variable.members is not None:
            return True
        histories = self._holdings[source].histories
        return not self._wish.names and any(
            source not in legacy.heirs.get(model, (source,)) and histories[model].optimized
            for model in variable.models
        )

    def _explain(
        self, name: str, source: int, target: int, legacy: Legacy, donors: Sequence[int]
    ) -> str:
        reason = self._objection(name, source, target, legacy)
        holders = (rank for rank in donors if name in self._variables[rank])
        better = [
            rank
            for rank in holders
            if not self._objection(name, rank, target, legacy)
            and self._is_replica(self._variables[rank][name], rank, target, legacy)
        ]
        if better:
            return f"{reason}; refill without --rank takes it from {name_ranks(better[:1])}"
        variable = self._variables[source][name]
        if variable.models and variable.members is None and "replica" in reason:
            return f"{reason}, so {_BUILD}; if it is one, name it and give --rank"
        return reason if variable.refusal else f"{reason}, so {_BUILD}"

    def _keep_bundles_whole(self, plan: RefillPlan, own: Mapping[str, Variable]) -> None:
        """An optimizer that came without its model would train a copy that nothing uses."""
        for name, source in list(plan.sources.items()):
            bundle = self._variables[source][name].bundle
            staying = sorted(n for n in bundle if n in own and n not in plan.sources)
            made = [n for n in staying if own[n].given_by is None]
            if made and not self._wish.names:
                del plan.sources[name]
                plan.refused[name] = (
                    f"it shares parameters with {made[0]}, which the rank has already; name both"
                )
                continue
            for other in staying:  # they come again, to be tied to it
                is_tied = own[other].given_by is not None or own[other].models or own[other].members
                if is_tied and not self._variables[source][other].refusal:
                    plan.sources[other] = source
        plan.kept = [name for name in plan.kept if name not in plan.sources]
