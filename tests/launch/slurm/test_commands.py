"""What is asked of kinds of site that the test bed is not, and how their answers are read."""

import pytest

from nbdist.errors import OptionError
from nbdist.launch.slurm import reasons
from nbdist.launch.slurm.commands import Resources, Shape, resources
from nbdist.launch.slurm.queries import JobInfo, clean_environment, parse_duration, parse_gpus
from nbdist.launch.slurm.reasons import JobEnd
from nbdist.options.cluster import ClusterOptions

DGX = Shape(256, 2, {"a100": 8})
SMALL = Shape(24, 1, {"v100": 4}, frozenset({"volta"}))
PLAIN = Shape(128, 2)


@pytest.mark.parametrize(
    ("shapes", "options", "gpus", "cpus"),
    [
        ([DGX], {}, "8", 256),
        ([DGX], {"nproc": 2}, "2", 64),
        ([DGX], {"nproc": 2, "cpus_per_rank": 6}, "2", 12),
        ([DGX], {"gpus": (0, 3)}, "4", 128),
        ([DGX], {"nproc": 16, "device": "cpu"}, None, 32),
        ([DGX], {"slurm_arg": ("--gres=gpu:4",)}, None, 128),
        ([DGX], {"nproc": 2, "slurm_arg": ("--cpus-per-gpu=4",)}, "2", None),
        ([DGX], {"nproc": 2, "slurm_arg": ("--exclusive",)}, "2", 256),
        ([DGX, SMALL], {"nproc": 2}, "2", 12),
        ([DGX, SMALL], {"nproc": 8}, "8", 256),
        ([DGX, SMALL], {"gpus_per_node": "a100:2"}, "a100:2", 64),
        ([DGX, SMALL, PLAIN], {"constraint": "volta"}, "4", 24),
        ([PLAIN], {"nproc": 4}, None, 8),
        ([PLAIN], {"nproc": 4, "threads": 3}, None, 24),
        ([], {"nproc": 4}, "4", 4),  # a site that hides its partitions
    ],
)
def test_each_rank_gets_a_gpu_and_that_gpus_share_of_the_cores(shapes, options, gpus, cpus):
    assert resources(ClusterOptions(**options), shapes) == Resources(gpus, cpus)


@pytest.mark.parametrize(
    ("shapes", "options", "fix"),
    [
        ([PLAIN], {"device": "cuda"}, "--partition with GPUs"),
        ([DGX], {"nproc": 16}, "--nnodes 2 --nproc 8"),
        ([DGX], {"nproc": 4, "gpus_per_node": "2"}, "--gpus-per-node 4"),
    ],
)
def test_ranks_that_would_lack_a_gpu_are_refused_before_the_queue(shapes, options, fix):
    with pytest.raises(OptionError, match=fix):
        resources(ClusterOptions(**options), shapes)


def test_slurms_notations_are_read():
    assert parse_gpus("gpu:a100:4(S:0,1),gpu:v100:2,shard:8") == {"a100": 4, "v100": 2}
    assert (parse_gpus("gpu:4"), parse_gpus("(null)")) == ({"": 4}, {})
    assert [*map(parse_duration, ("59:01", "1-02:00:00", "UNLIMITED"))] == [3541, 93600, None]


def test_an_enclosing_job_does_not_shape_our_commands():
    inherited = dict.fromkeys(["SLURM_NTASKS", "SRUN_CPUS_PER_TASK", "CUDA_VISIBLE_DEVICES"], "1")
    kept = {"SLURM_CONF": "/etc/x", "PATH": "/bin"}
    assert clean_environment(inherited | kept) == kept


@pytest.mark.parametrize(
    ("state", "log", "end"),
    [
        ("PREEMPTED", "", JobEnd.PREEMPTED),
        ("NODE_FAIL", "", JobEnd.NODE_FAIL),
        ("COMPLETING", "*** STEP 1.0 CANCELLED AT 12:00 DUE TO PREEMPTION ***", JobEnd.PREEMPTED),
        ("RUNNING", "DUE TO NODE FAILURE", None),
    ],
)
def test_the_end_of_a_job_is_read_from_its_state_or_its_log(state, log, end):
    assert reasons.ending(JobInfo("1", state, "", "", None, 1, "a", "gpu"), log) is end
