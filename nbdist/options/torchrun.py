"""torchrun's flags that have no place here, and why."""

from __future__ import annotations

_OUTPUT = "Every rank's output comes to the notebook: see --show and %nbdist logs."

WHY_NOT = {
    "node_rank": (
        "nbdist starts all nodes at once, in the order of --hosts or of the Slurm job. For nodes "
        "that you start yourself, it is an option of `nbdist join`."
    ),
    "max_restarts": "Ranks are never restarted together: a dead one is replaced, and others go on.",
    "monitor_interval": "A rank's death is noticed at once, without polling.",
    "rdzv_conf": "Its join_timeout is --start-timeout here, and its last_call_timeout --last-call.",
    "local_addr": "Nodes find their own addresses. Choose their network with --interface.",
    "start_method": "Ranks are forked wherever that is safe, and spawned otherwise.",
    "numa_binding": "Ranks are bound by default: see --bind.",
    "role": "All ranks have one role. To run a cell on some of them, use --ranks.",
    "log_dir": _OUTPUT,
    "redirects": _OUTPUT,
    "tee": _OUTPUT,
    "local_ranks_filter": _OUTPUT,
}
