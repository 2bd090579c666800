import pytest
from machines import NAMES, made_up, raw, real

from nbdist.errors import OptionError
from nbdist.hardware.machine_file import from_json, to_json
from nbdist.placement.plan import PlacementRequest, plan
from nbdist.text.ranges import format_ranges, parse_ranges


def masks(machine, **request):
    return [
        format_ranges(placement.cpus)
        for placement in plan(machine, PlacementRequest(**request)).placements
    ]


def cpus(text):
    return parse_ranges(text, "cpus")


@pytest.mark.parametrize("bind", ["local", "auto"])
@pytest.mark.parametrize("name", [name for name in NAMES if raw(name)["recommended"]])
def test_the_plan_equals_the_sites_own_map(name, bind):
    machine = from_json({**raw(name), "recommended": None})
    for placement in plan(machine, PlacementRequest(bind=bind)).placements:
        theirs = cpus(raw(name)["recommended"][str(placement.gpu)])
        assert machine.cores_of(placement.cpus) == machine.cores_of(theirs)


def test_auto_adds_the_neighbouring_node_that_has_no_gpu():
    assert masks(real("dgx-a100"), bind="local")[:2] == ["48-55,176-183", "56-63,184-191"]
    assert masks(real("dgx-a100").narrowed(range(128)))[::2] == [
        "32-39,48-55",
        "0-7,16-23",
        "96-103,112-119",
        "64-71,80-87",
    ]


def test_distances_outweigh_node_ids():
    distances = {0: [10, 32, 32, 12], 1: [32, 10, 12, 32], 2: [32, 12, 10, 32], 3: [12, 32, 32, 10]}
    nodes = ["0-1", "2-3", "4-5", "6-7"]
    assert masks(made_up(nodes, [0, 1])) == ["0-1,4-5", "2-3,6-7"]
    assert masks(made_up(nodes, [0, 1], distances=distances)) == ["0-1,6-7", "2-5"]


def test_a_gpu_with_a_wide_neighbourhood_leaves_the_narrow_one_alone():
    assert masks(made_up(["0-15"], ["0-15", "0-7"])) == ["8-15", "0-7"]
    assert masks(made_up(["0-15"], ["0-15", "0-1"])) == ["2-15", "0-1"]


def test_overlapping_neighbourhoods_are_shared_evenly():
    assert masks(made_up(["0-11"], ["0-7", "4-11"])) == ["0-5", "6-11"]


def test_a_gpu_prefers_its_own_node_within_a_wider_neighbourhood():
    machine = from_json(
        {
            "numa": [{"id": 0, "cpus": "0-3"}, {"id": 1, "cpus": "4-7"}],
            "gpus": [{"numa": 1, "cpus": "0-7"}, {"numa": 0, "cpus": "0-7"}],
        }
    )
    assert masks(machine) == ["4-7", "0-3"]


def test_ranks_stay_in_their_cache_however_its_cpus_are_numbered():
    assert masks(made_up(["0-7"], [0, 0], l3=["1,3,5,7", "0,2,4,6"])) == ["0,2,4,6", "1,3,5,7"]


def test_the_odd_core_goes_where_it_keeps_ranks_in_their_caches():
    machine = made_up(["0-15"], [0, 0], l3=["0-7", "8-15"], allowed_cpus="1-15")
    assert masks(machine) == ["1-7", "8-15"]


def test_a_core_with_one_allowed_thread_is_still_one_ranks():
    machine = made_up(["0-7"], [0, 0], threads_per_core=2, smt_offset=4, allowed_cpus="0-1,4,6-7")
    assert masks(machine) == ["0-1,4", "6-7"]


def test_gpus_count_the_visible_ones_and_keep_their_cores():
    machine = from_json({**raw("frontier"), "visible_gpus": [5, 0]})
    placements = plan(machine, PlacementRequest(gpus=(1, 0))).placements
    assert [
        (placement.gpu, placement.pci, placement.numa, placement.cpus[0])
        for placement in placements
    ] == [
        (1, "0000:c1:00.0", 3, 49),
        (0, "0000:d6:00.0", 0, 9),
    ]


def test_a_job_that_holds_some_gpus_gives_them_all_its_cpus():
    data = raw("dgx-h100")
    machine = from_json({**data, "gpus": data["gpus"][:2], "allowed_cpus": "0-7,56-59"})
    assert masks(machine) == ["0-3,56-57", "4-7,58-59"]


def test_eight_ranks_on_seven_cores_are_spread_and_warned_of():
    machine = from_json({**raw("frontier"), "allowed_cpus": "1-7", "in_slurm_job": True})
    result = plan(machine, PlacementRequest(host="node2"))
    assert {placement.cpus for placement in result.placements} == {(cpu,) for cpu in range(1, 8)}
    few, far = result.warnings
    assert "8 ranks share 7 cores on node2: this job may use only CPUs 1-7" in few
    assert "--cpus-per-rank" in few
    assert "ranks 0-3,6-7" in far and "enforce-binding" in far


def test_gpus_without_a_local_core_get_an_equal_share_and_a_warning():
    result = plan(real("dgx-h100").narrowed(range(56)), PlacementRequest())
    assert [len(placement.cpus) for placement in result.placements] == [7] * 8
    (warning,) = result.warnings
    assert "ranks 4-7" in warning and "--gpus" in warning


def test_ranks_that_share_a_core_get_different_threads_of_it():
    machine = made_up(["0-3"], threads_per_core=2, smt_offset=2)
    assert masks(machine, nproc=4) == ["0", "1", "2", "3"]


def test_a_laptop_gets_one_quiet_line():
    result = plan(made_up(["0-1"]), PlacementRequest(nproc=8))
    assert (result.warnings, result.notes) == ((), ("8 ranks share 2 cores on box.",))


def test_cpu_ranks_stay_within_a_numa_node():
    placements = plan(real("adroit-interleaved"), PlacementRequest(device="cpu")).placements
    assert [
        (placement.gpu, placement.numa, placement.memory_node, placement.threads)
        for placement in placements
    ] == [
        (None, 0, 0, 24),
        (None, 1, 1, 24),
    ]


def test_threads_follow_physical_cores_the_quota_and_the_flag():
    def threads(machine, **request):
        return {
            placement.threads for placement in plan(machine, PlacementRequest(**request)).placements
        }

    assert threads(real("dgx-h100")) == threads(real("dgx-h100"), bind="none") == {14}
    limited = from_json({**raw("dgx-h100"), "cpu_quota": 20.5})
    assert threads(limited) == {2}
    assert threads(limited, threads=5) == {5}
    assert "20.5 CPUs" in plan(limited, PlacementRequest()).notes[0]


def test_bind_none_leaves_cpus_and_memory_alone():
    machine = real("frontier")
    for placement in plan(machine, PlacementRequest(bind="none")).placements:
        assert (placement.cpus, placement.pinned, placement.memory_node) == (
            machine.allowed_cpus,
            False,
            None,
        )


def test_a_map_is_followed_and_its_faults_are_named():
    result = plan(real("perlmutter-gpu"), PlacementRequest(nproc=2, bind="48-50:112"))
    assert [placement.cpus for placement in result.placements] == [(48, 49, 50), (112,)]
    sharing, far = result.warnings
    assert "ranks 0-1 share cores" in sharing
    assert "rank 1 " in far and "32-47,96-111" in far


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (
            PlacementRequest(16, host="node2"),
            "16 ranks on node2: it has 8 GPUs.*--nnodes 2 --nproc 8",
        ),
        (PlacementRequest(9), "9 ranks .* 8 GPUs.*--nproc 8.*--device cpu"),
        (PlacementRequest(3, gpus=(0, 1)), "3 ranks .*--gpus names 2 GPUs"),
        (PlacementRequest(gpus=(7, 8)), "GPU 8 .*0-7"),
        (PlacementRequest(2, bind="0-3:9"), "CPU 0, which this job may not use"),
        (PlacementRequest(bind="1:2"), "2 CPU lists for 8 ranks"),
        (PlacementRequest(bind="closest"), "auto, local, none or a map"),
        (PlacementRequest(2, bind="1::2"), "joined by colons"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_fix(request_, words):
    with pytest.raises(OptionError, match=f"(?s){words}"):
        plan(real("frontier"), request_)


def test_device_cpu_lifts_the_limit_of_one_rank_per_gpu():
    assert len(set(masks(real("frontier"), nproc=16, device="cpu"))) == 16


def test_device_cuda_without_a_gpu_is_refused():
    with pytest.raises(OptionError, match="--device cuda on box: it has 0 GPUs"):
        plan(made_up(["0-3"]), PlacementRequest(device="cuda"))


def test_a_gpu_on_a_node_without_cpus_gets_the_nearest_cores_and_a_warning():
    distances = {0: [10, 32, 12], 1: [32, 10, 32], 2: [12, 32, 10]}
    machine = made_up(["0-3", "4-7", ""], [2], distances=distances)
    both = from_json({**to_json(machine), "gpus": [{"numa": -1}, {"numa": 2}]})
    assert masks(both) == ["4-7", "0-3"]
    assert "its NUMA node has no CPUs" in plan(machine, PlacementRequest()).warnings[0]


def test_caches_that_do_not_divide_evenly_still_hold_most_ranks():
    machine = made_up(["0-23"], [0] * 4, l3=["0-7", "8-15", "16-23"])
    assert masks(machine) == ["0-5", "6-7,14-15,22-23", "8-13", "16-21"]
