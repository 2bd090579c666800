"""Makes the process groups that an image refers to, where this rank lacks them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch.distributed as dist

from nbdist.identity import context
from nbdist.protocol.recovery import GroupPlan
from nbdist.protocol.snapshots import GroupsFound
from nbdist.rank.c10d import groups, torch_private
from nbdist.rank.image import revive


def look_for(plans: Sequence[GroupPlan]) -> GroupsFound:
    """Among these, the groups that this rank should be a member of."""
    own = (plan for plan in plans if context().rank in plan.members)
    return GroupsFound(
        missing=tuple(plan for plan in own if revive.find_group(*_key_of(plan)) is None),
        names=frozenset(each.group_name for each in torch_private.groups()),
        count=torch_private.group_count(),
    )


@groups.connecting()
def make(renamed: Sequence[tuple[GroupPlan, str]], count: int, generation: int) -> None:
    """Each under its new name, the default one first. `count` names will have been used."""
    store: dist.Store
    if dist.is_initialized():
        store = dist.PrefixStore(f"again/{generation}", torch_private.group_store(dist.group.WORLD))
    else:
        store = groups.open_store(generation)
    groups.create_all([replace(plan, name=name) for plan, name in renamed], store)
    by_name = {str(each.group_name): each for each in torch_private.groups()}
    for plan, name in renamed:
        if context().rank in plan.members and not plan.default:
            revive.stand_in_groups[plan.name, plan.members] = by_name[name]
    torch_private.set_group_count(count)


def _key_of(plan: GroupPlan) -> tuple[str, tuple[int, ...], str]:
    return "" if plan.default else plan.name, plan.members, plan.backend
