"""Decides how each variable of a save comes back: rebuilt, filled in place, or not at all. Pure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from nbdist.head.recovery.drift import listed
from nbdist.protocol.saves import Presence
from nbdist.saves.manifest import Holder, SaveManifest
from nbdist.text import units

TIED = "it belongs to the ranks that were saved"
UNEQUAL = "it differed between the ranks", "only some ranks had it"
KEPT = "it belongs to a model that exists"


@dataclass
class Routing:
    rebuilt: list[str] = field(default_factory=list)
    filled: dict[str, Holder] = field(default_factory=dict)  # by expression
    others: dict[str, str] = field(default_factory=dict)  # why each is not rebuilt
    stale: list[str] = field(default_factory=list)  # they hold a model that is replaced


def difference(manifest: SaveManifest, ranks: Mapping[int, Presence]) -> str:
    """What keeps the saved ranks from being rebuilt as they were. Empty if nothing does."""
    if len(ranks) != manifest.world_size:
        return f"it is of {units.count(manifest.world_size, 'rank')}, and these are {len(ranks)}"
    for here in {each.platform for each in ranks.values()}:
        for label, part in (("torch ", "torch"), ("Python ", "python"), ("", "device")):
            if (saved := getattr(manifest.platform, part)) != (now := getattr(here, part)):
                return f"it was made on {label}{saved}, and this is {label}{now}"
    return ""


def plan_load(
    manifest: SaveManifest,
    names: Collection[str],
    ranks: Mapping[int, Presence],
    failed: Mapping[str, str],
) -> Routing:
    """`failed` has those that some rank could not rebuild."""
    saved, is_exact = manifest.variables, not difference(manifest, ranks)
    anchors: dict[str, set[str]] = {}
    for name, its in {pair for each in ranks.values() for pair in each.anchors.items()}:
        anchors.setdefault(name, set()).update(its)
    there = frozenset().union(*(each.holders for each in ranks.values()))
    classes = frozenset().union(*(each.classes for each in ranks.values()))
    others = {e: why for e in names if (why := failed.get(e) or _obstacle(manifest, e, ranks))}
    if not is_exact:
        others = dict.fromkeys((each for each in names if each in anchors), KEPT) | others

    def apart_from(name: str) -> set[str]:
        """What exists, and would not follow a copy of it."""
        family = (e for e in saved if saved[e].family == saved[name].family and saved[e].has_models)
        staying = {each for each in family if each in anchors} | anchors.get(name, set())
        return {each for each in staying - {name} if each not in names or each in others}

    def held_back_by(name: str) -> set[str]:
        if not is_exact:  # nor would what is yet to be built
            family = (each for each in others if saved[each].family == saved[name].family)
            return apart_from(name) | {each for each in family if saved[each].has_models}
        # A replaced rank has nothing that could be filled.
        having = {name in each.names for each in ranks.values()}
        return set() if saved[name].is_everywhere and len(having) > 1 else apart_from(name)

    with_models = [each for each in names if saved[each].has_models or each in anchors]
    while held := {e: by for e in with_models if e not in others and (by := held_back_by(e))}:
        others |= {e: f"it shares its tensors with {listed(sorted(by))}" for e, by in held.items()}
    filled = {
        e: each for e, each in manifest.holders.items() if each.variable in others and e in there
    }
    if any(each.kind != "tensor" for each in filled.values()):
        # `super(Net, self)` and `isinstance` would fail for the objects that stay.
        others |= {name: KEPT for name in names if name in classes}
    stale = {each for name in with_models if name not in others for each in apart_from(name)}
    return Routing([each for each in names if each not in others], filled, others, sorted(stale))


def with_contents_filled(manifest: SaveManifest, routing: Routing) -> list[str]:
    """Not what only describes the saved ranks, as an object with groups and their sizes does."""
    return [
        name
        for name, why in routing.others.items()
        if manifest.variables[name].has_models or why not in (TIED, *UNEQUAL)
    ]


def _obstacle(manifest: SaveManifest, name: str, ranks: Mapping[int, Presence]) -> str:
    saved, pythons = manifest.variables[name], {each.platform.python for each in ranks.values()}
    if saved.holes:
        return f"it held {' and '.join(saved.holes)}"
    if saved.is_tied and difference(manifest, ranks):
        return TIED
    if saved.has_code and pythons != {manifest.platform.python}:
        return f"it has code of Python {manifest.platform.python}"
    # What another rank had lost must not come to the first alone, beside the others' own.
    would_mix = name in manifest.lost and any(name in e.names for n, e in ranks.items() if n)
    is_first_ranks = saved.is_first_ranks and not would_mix
    if not (saved.is_equal or is_first_ranks) and len(ranks) != manifest.world_size:
        return UNEQUAL[not saved.is_everywhere]
    return ""
