"""The options of `topology` and `doctor`, which plan as a start would but start nothing."""

from nbdist.options import values
from nbdist.options.cluster import CLUSTER_OPTIONS, ClusterOptions
from nbdist.options.parser import JSON, Option
from nbdist.placement.plan import PlacementRequest


def _cluster_options(*names: str) -> tuple[Option, ...]:
    return tuple(option for option in CLUSTER_OPTIONS if option.name in names)


_PLACEMENT = _cluster_options("nproc", "device", "gpus", "share_gpus", "bind", "threads", "preset")

TOPOLOGY_OPTIONS = (
    *_PLACEMENT,
    Option("from", values.path, "Plan for the machine in this file, as --save writes it.", "FILE"),
    Option("cpus", values.number_list, "Narrow the CPUs that the job may use.", "LIST"),
    Option("save", values.path, "Write the machine to this file, as for a bug report.", "FILE"),
    JSON,
)
DOCTOR_OPTIONS = (*_PLACEMENT, *_cluster_options("env", "python", "setup"), JSON)


def request_of(options: ClusterOptions) -> PlacementRequest:
    return PlacementRequest(
        options.nproc,
        options.device,
        options.gpus,
        options.bind,
        options.threads,
        share_gpus=options.share_gpus,
    )
