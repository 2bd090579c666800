"""The modules whose functions a kernel calls in the head, as in `on_head.status.status`.

mypy sees the real functions. At run time these are only names, so the kernel imports none of them.
"""

from typing import TYPE_CHECKING

from nbdist.protocol.rpc import RemoteName

__all__ = ["on_head"]

if TYPE_CHECKING:
    import nbdist.head.cell
    import nbdist.head.hangs.stacks
    import nbdist.head.ipyparallel_engines
    import nbdist.head.mending
    import nbdist.head.metrics
    import nbdist.head.recovery.heal
    import nbdist.head.refill_sync
    import nbdist.head.requests
    import nbdist.head.resize
    import nbdist.head.saves.loading
    import nbdist.head.saves.saving
    import nbdist.head.snapshots.atomic
    import nbdist.head.snapshots.rollback
    import nbdist.head.snapshots.taking
    import nbdist.head.startup.start
    import nbdist.head.status
    import nbdist.head.timings.sweeps
    import nbdist.head.timings.trace
    import nbdist.head.values.diff
    import nbdist.head.values.peek
    import nbdist.head.values.show

    on_head = nbdist.head
else:
    on_head = RemoteName("nbdist.head")
