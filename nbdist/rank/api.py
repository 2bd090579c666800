"""The modules whose functions other processes call on a rank, as in `on_rank.setup.assign_rank`.

mypy sees the real functions. At run time these are only names, so the caller imports no torch.
"""

from typing import TYPE_CHECKING

from nbdist.protocol.rpc import RemoteName

__all__ = ["on_rank"]

if TYPE_CHECKING:
    import nbdist.rank.belongings
    import nbdist.rank.c10d.check
    import nbdist.rank.c10d.groups
    import nbdist.rank.c10d.silence
    import nbdist.rank.execute
    import nbdist.rank.hangs.probe
    import nbdist.rank.hangs.stacks
    import nbdist.rank.image.ambient
    import nbdist.rank.image.groups
    import nbdist.rank.metrics.recorder
    import nbdist.rank.numerics.check_nan
    import nbdist.rank.pinning
    import nbdist.rank.recovery.abort
    import nbdist.rank.recovery.abort_nccl
    import nbdist.rank.recovery.heal
    import nbdist.rank.recovery.history
    import nbdist.rank.recovery.models
    import nbdist.rank.recovery.namespace
    import nbdist.rank.recovery.refill
    import nbdist.rank.recovery.replicas
    import nbdist.rank.recovery.safe_steps
    import nbdist.rank.recovery.step_stop
    import nbdist.rank.recovery.sync
    import nbdist.rank.recovery.torn
    import nbdist.rank.recovery.variables
    import nbdist.rank.saves.progress
    import nbdist.rank.saves.reading
    import nbdist.rank.saves.steps
    import nbdist.rank.saves.writing
    import nbdist.rank.setup
    import nbdist.rank.shell.debugger
    import nbdist.rank.shell.interpreter
    import nbdist.rank.shell.introspection
    import nbdist.rank.shell.prompts
    import nbdist.rank.snapshot
    import nbdist.rank.summaries.blocks
    import nbdist.rank.summaries.sharing
    import nbdist.rank.timings.benchmark_group
    import nbdist.rank.timings.clocks
    import nbdist.rank.timings.collective
    import nbdist.rank.timings.pair
    import nbdist.rank.timings.profiler
    import nbdist.rank.timings.survey
    import nbdist.rank.timings.tracer
    import nbdist.rank.transfer
    import nbdist.rank.values.diff
    import nbdist.rank.values.peek
    import nbdist.rank.values.show

    on_rank = nbdist.rank
else:
    on_rank = RemoteName("nbdist.rank")
