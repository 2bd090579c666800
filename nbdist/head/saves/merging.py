"""Makes one save of what the ranks offer. Pure.

Equal keys need not be equal values, as with a rank's own tensor or the stages of a pipeline. So all
is decided by the digests of the contents.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from nbdist.protocol.saves import SaveOffer
from nbdist.saves.keys import FIRST_RANKS, NEVER_SHARED, KeyEntry, KeyTable, Record
from nbdist.saves.manifest import Holder, SavedVariable
from nbdist.text.ranges import name_ranks
from nbdist.text.table import connected

Offers = Mapping[int, SaveOffer]


def choose_writers(offers: Offers) -> dict[str, int]:
    """For each record that several ranks have, the one of them with the least to write."""
    having, sizes = defaultdict(list), dict[str, int]()
    for rank, offer in offers.items():
        sizes.update(offer.records)
        for digest in offer.records:
            having[digest].append(rank)
    loads, writers = dict.fromkeys(offers, 0), {}
    for digest in sorted(having, key=lambda each: (len(having[each]) > 1, -sizes[each])):
        writer = min(having[digest], key=loads.__getitem__)
        loads[writer] += sizes[digest]
        if len(having[digest]) > 1:
            writers[digest] = writer
    return writers


def merge_keys(offers: Offers, records: Mapping[str, Record]) -> KeyTable:
    by_key: dict[str, dict[int, KeyEntry]] = defaultdict(dict)
    for rank in sorted(offers):
        for key, entry in offers[rank].keys.items():
            by_key[key][rank] = entry
    common, own = {}, {}
    for key, by_rank in by_key.items():
        if whole := _whole(by_rank.values()):
            common[key] = whole
            continue
        own[key], first = by_rank, next(iter(by_rank.values()))
        if first.rule == FIRST_RANKS and first.is_complete:
            common[key] = first
    return KeyTable(common, own, records)


def _whole(entries: Collection[KeyEntry]) -> KeyEntry | None:
    """If they are replicas or shards of one value. Chunks that differ in one place are too many."""
    is_linked = any(each.is_linked for each in entries)  # an empty shard shares no memory
    first, *others = distinct = list({e._replace(is_linked=is_linked): None for e in entries})
    if first.rule == NEVER_SHARED or any(e._replace(chunks=first.chunks) != first for e in others):
        return None
    whole = first._replace(chunks=tuple(sorted({c for each in distinct for c in each.chunks})))
    has_no_twins = len({each.offset for each in whole.chunks}) == len(whole.chunks)
    return whole if whole.is_complete and has_no_twins else None


def merge_variables(offers: Offers) -> dict[str, SavedVariable]:
    by_name = defaultdict(list)
    for rank in sorted(offers):
        for name, each in offers[rank].variables.items():
            by_name[name].append(each)
    kin = {name: {name, *(each.family for each in some)} for name, some in by_name.items()}
    families = {name: names for names in connected(kin) for name in names}
    return {
        name: SavedVariable(
            family=min(families[name]),
            has_models=any(each.has_models for each in some),
            is_tied=any(each.is_tied for each in some),
            has_code=any(each.has_code for each in some),
            is_everywhere=len(some) == len(offers),
            is_equal=len({each.fingerprints.get(name) for each in offers.values()}) == 1,
            is_first_ranks=len(some) == 1 and name in offers[0].variables,
            holes=tuple(dict.fromkeys(hole for each in some for hole in each.holes)),
            cell=some[0].cell,
            role=some[0].role,
            unkeyed=tuple(dict.fromkeys(place for each in some for place in each.unkeyed)),
        )
        for name, some in by_name.items()
    }


def merge_holders(offers: Offers) -> dict[str, Holder]:
    holders: dict[str, Holder] = {}
    for name, each in (pair for rank in sorted(offers) for pair in offers[rank].holders.items()):
        first = holders.setdefault(name, each)
        unlike = "it was another kind of thing on some ranks" * (first.kind != each.kind)
        holders[name] = replace(first, obstacle=first.obstacle or each.obstacle or unlike)
    return holders


def merge_reasons(by_rank: Mapping[int, Mapping[str, str]]) -> dict[str, str]:
    """For each name the first reason, which says where it holds if not everywhere."""
    found: dict[str, dict[int, str]] = defaultdict(dict)
    for rank in sorted(by_rank):
        for name, reason in by_rank[rank].items():
            found[name][rank] = reason
    return {
        name: next(iter(its.values())) + f", on {name_ranks(its)}" * (len(its) < len(by_rank))
        for name, its in found.items()
    }
