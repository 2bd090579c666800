"""Lets the ranks compare their parts of a torn model during a cell, where the head does not.

A rank sees only that it has loaded something, and not whether that fits what the others have.
"""

import pickle
from collections.abc import Collection
from datetime import timedelta

import torch.distributed as dist

from nbdist.identity import context
from nbdist.protocol.standing import Standing, mismatch
from nbdist.rank.c10d import torch_private
from nbdist.rank.incompatible import TorchIncompatible

_PATIENCE = timedelta(seconds=10)
_ALONE = "Not all of its ranks came to this step, so their parts could not be compared."
_NONE = "none"  # to the store, an empty value is a missing one


def objection(key: str, ranks: Collection[int], own: Standing, refusal: str = "") -> str:
    """Why no rank may step, the same on all. A rank that has a `refusal` waits for no other."""
    if not dist.is_initialized():
        return refusal or _ALONE
    try:
        store = dist.PrefixStore(f"nbdist/torn/{key}", torch_private.group_store(dist.group.WORLD))
        if refusal:
            store.compare_set("verdict", "", refusal)
        store.set(str(context().rank), pickle.dumps(own))  # type: ignore[arg-type]
        verdict = store.compare_set("verdict", "", refusal or _compare(store, ranks) or _NONE)
    except (dist.DistError, TorchIncompatible):
        return refusal or _ALONE
    return verdict.decode().removeprefix(_NONE)


def _compare(store: dist.Store, ranks: Collection[int]) -> str:
    try:
        store.wait(list(map(str, ranks)), _PATIENCE)
    except dist.DistStoreError:
        return _ALONE
    return mismatch({r: pickle.loads(store.get(str(r))) for r in ranks})
