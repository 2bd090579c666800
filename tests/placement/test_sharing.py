"""--share-gpus, as far as it can be told without a process."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from machines import NAMES, real
from made_up_timings import p2p

import nbdist
from nbdist.display.topology import Topology
from nbdist.errors import OptionError
from nbdist.head.startup import backends, layout
from nbdist.launch.slurm.commands import Shape, resources, step_resources
from nbdist.node.launcher_env import read_task
from nbdist.options.cluster import ClusterOptions
from nbdist.placement.layout import planned_layout
from nbdist.placement.plan import PlacementRequest, plan
from nbdist.system import nccl_settings
from nbdist.system.environment import inheritable
from nbdist.timings.links import link_between, sharing_caveat
from nbdist.timings.sweeps import suspects

FOUR = real("perlmutter-gpu")


def shared(machine=FOUR, **request):
    return plan(machine, PlacementRequest(share_gpus=True, **request))


def test_ranks_are_dealt_round_the_chosen_gpus():
    placements = shared(nproc=5, gpus=(3, 1)).placements
    assert [(placement.gpu, placement.gpu_ranks) for placement in placements] == [
        (3, 3),
        (1, 2),
    ] * 2 + [(3, 3)]


@pytest.mark.parametrize("name", NAMES)
def test_the_ranks_of_a_gpu_divide_its_cores_and_enough_gpus_change_nothing(name):
    machine = real(name)
    alone = plan(machine, PlacementRequest())
    assert shared(machine) == alone
    placements = shared(machine, nproc=2 * len(alone.placements)).placements
    for whole in alone.placements:
        halves = [placement.cpus for placement in placements if placement.gpu == whole.gpu]
        assert all(halves) and sorted(halves[0] + halves[1]) == list(whole.cpus)


def test_more_ranks_than_their_gpu_has_cores_are_told_of():
    assert "--bind none" in " ".join(shared(nproc=17, gpus=(0,)).notes)


@pytest.mark.parametrize(("machine", "device"), [(FOUR, "cpu"), (replace(FOUR, gpus=()), "auto")])
def test_ranks_on_the_cpu_are_told_that_nothing_is_shared(machine, device):
    planned = shared(machine, nproc=8, device=device)
    assert not planned.shares_gpus and "nothing to share" in planned.notes[-1]


@pytest.mark.parametrize(
    "refused",
    [
        lambda: plan(FOUR, PlacementRequest(nproc=5)),
        lambda: plan(FOUR, PlacementRequest(nproc=2, gpus=(0,))),
        lambda: resources(ClusterOptions(nproc=8), [Shape(64, 1, {"": 4})]),
        lambda: step_resources(ClusterOptions(nproc=2, gpus_per_node="1")),
        lambda: layout.plan_machine(tasks([FOUR] * 5), ClusterOptions()),
    ],
)
def test_every_refusal_of_too_many_ranks_names_the_flag(refused):
    with pytest.raises(OptionError, match="--share-gpus"):
        refused()


@pytest.mark.parametrize(
    ("options", "gpus"),
    [({"nproc": 2}, "2"), ({"nproc": 8}, "4"), ({"nproc": 8, "gpus_per_node": "1"}, "1")],
)
def test_slurm_is_asked_for_no_more_gpus_than_a_node_has(options, gpus):
    asked = resources(ClusterOptions(share_gpus=True, **options), [Shape(64, 1, {"": 4})])
    assert asked.gpus == gpus


class Agent(SimpleNamespace):
    __hash__ = object.__hash__


def tasks(machines, rank_name="SLURM_PROCID", size_name="SLURM_STEP_NUM_TASKS"):
    def agent(rank, machine):
        task = read_task({rank_name: str(rank), size_name: str(len(machines))})
        handshake = SimpleNamespace(task=task)
        return Agent(host="n", machine=machine, handshake=handshake, runtime=Agent(gpu_build=True))

    return [agent(*each) for each in enumerate(machines)]


@pytest.mark.parametrize(
    ("names", "fix"),
    [
        (("RANK", "WORLD_SIZE"), "torchrun --nproc-per-node=4,"),
        (("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), "srun --ntasks-per-node=4,"),
        (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), "mpirun -N 4 "),
        (("PMI_RANK", "PMI_SIZE"), "MPICH: -ppn 4;"),
    ],
)
def test_more_tasks_than_gpus_are_refused_with_that_launchers_own_flag(names, fix):
    with pytest.raises(OptionError, match=fix):
        layout.plan_machine(tasks([FOUR] * 5, *names), ClusterOptions())


@pytest.mark.parametrize(
    "machines",
    [
        [replace(FOUR, visible=(0, 1))] * 3,
        [replace(FOUR, visible=(0, 1)).narrowed([cpu]) for cpu in range(3)],
        [replace(FOUR, visible=(gpu,)) for gpu in (0, 1, 0)],
    ],
    ids=["all see all", "cores dealt out", "GPUs dealt out"],
)
def test_the_tasks_of_another_launcher_share_gpus(machines):
    plans = layout.plan_machine(tasks(machines), ClusterOptions(share_gpus=True)).values()
    assert [(each.placements[0].pci, each.placements[0].gpu_ranks) for each in plans] == [
        (FOUR.gpus[gpu].pci, ranks) for gpu, ranks in [(0, 2), (1, 1), (0, 2)]
    ]


def test_a_node_with_enough_gpus_keeps_its_own_links_and_takes_the_others_network():
    enough = backends.sharing_settings(shared(nproc=4), sockets_only=True, host_id="a")
    assert enough["NCCL_NET"] == "Socket"
    assert not {"NCCL_HOSTID", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"} & set(enough)
    assert backends.sharing_settings(shared(nproc=4), sockets_only=False, host_id="a") == {}


def test_topology_shows_the_sharing():
    topology = Topology([planned_layout(FOUR, shared(nproc=5))], live=False)
    assert repr(topology).count("cuda:0 (shared by 2)") == 2
    assert "cuda:1 (" not in repr(topology) and ">×2<" in topology._repr_svg_()


def test_timings_say_that_they_measure_no_link_also_when_loaded(tmp_path):
    apart = p2p(nodes=1, backends=("nccl",))
    sites = tuple(replace(site, pci="0", shares_gpus=True) for site in apart.machine)
    link = link_between(*sites[:2], "nccl")
    result = replace(apart, machine=sites, rows=tuple(replace(r, link=link) for r in apart.rows))
    result.save(tmp_path / "shared.json")
    for each in (result, nbdist.load_timings(tmp_path / "shared.json")):
        assert "measure no link" in each.findings[0] and "no link is measured" in each.svg()
        assert "stands out" not in repr(each)
    assert suspects.find([replace(row, link="PCIe") for row in result.rows])
    assert not suspects.find(result.rows)


def test_timings_between_other_nodes_say_that_they_went_through_sockets():
    sites = [replace(site, sockets_only=True) for site in p2p().machine]
    assert "sockets between nodes" in sharing_caveat(sites, ["nccl"])[0]
    assert not sharing_caveat(sites[:2], ["nccl"])


def test_timings_that_were_saved_without_a_word_of_sharing_still_open(tmp_path):
    p2p().save(file := tmp_path / "old.json")
    text = file.read_text().replace(', "shares_gpus": false, "sockets_only": false', "")
    assert "shares_gpus" not in text
    file.write_text(text)
    assert nbdist.load_timings(file).findings == p2p().findings


def test_nccls_settings_come_from_the_environment_then_the_users_file_then_the_sites(tmp_path):
    (own := tmp_path / "own").write_text("NCCL_A=own\nNCCL_B==eth1\n#NCCL_C=no\nNCCL_B=later")
    (site := tmp_path / "site").write_text("NCCL_B=site\nNCCL_C=site\nNCCL_D\n")
    environ = {"NCCL_A": "env", "NCCL_CONF_FILE": str(own)}
    assert nccl_settings.in_force(environ, site) == {**environ, "NCCL_B": "=eth1", "NCCL_C": "site"}


def test_only_torchruns_own_error_handling_is_not_inherited():
    name, torchrun = "TORCH_NCCL_ASYNC_ERROR_HANDLING", {"TORCHELASTIC_RUN_ID": "none"}
    assert inheritable({**torchrun, name: "1"}) == {}
    assert inheritable({**torchrun, name: "2"}) == {name: "2"}
    assert inheritable({name: "1"}) == {name: "1"}
