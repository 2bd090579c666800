"""The options for nodes: their spellings and their contradictions."""

import pytest

from nbdist.errors import OptionError
from nbdist.options.cluster import CLUSTER_OPTIONS, spell_options
from nbdist.options.launching import named_launcher
from nbdist.options.parser import read_arguments, split_line
from nbdist.options.presets import resolve


def read(line, over=None):
    given, _ = read_arguments(split_line(line), CLUSTER_OPTIONS)
    return resolve(given, over)


@pytest.mark.parametrize(
    ("typed", "for_slurm"),
    [
        *((same, same) for same in ("30", "30:15", "1:30:00", "2-12", "2-12:30", "1-00:00:30")),
        *(("2h", "120"), ("90m", "90"), ("1h30m", "90"), ("1.5h", "90"), ("45s", "1")),
        ("infinite", "UNLIMITED"),
    ],
)
def test_times_reach_slurm_in_its_own_spelling(typed, for_slurm):
    assert read(f"--time {typed}").time == for_slurm


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--nnodes 3:2", "The minimum comes first"),
        ("--nnodes 0", "from 1 to"),
        ("--standalone --nnodes 2", "one node"),
        ("--standalone --rdzv-endpoint a:1", "rules out this --rdzv-endpoint"),
        ("--rdzv-backend static --nnodes 1:2", "cannot vary"),
        ("--rdzv-endpoint a:1 --master-addr b", "--master-addr b differs"),
        ("--rdzv-backend c10d --rdzv-endpoint a:5 --master-port 5", "a second port"),
        ("--rdzv-endpoint a:70000", "up to 65535"),
        ("--master-addr 0.0.0.0", "every address"),
        ("--launcher local --partition gpu", "for the slurm launcher"),
        ("--launcher local --nnodes 2", "this one machine"),
        ("--hosts a --time 5", "for the ssh launcher"),
        ("--hosts a,b --nnodes 3", "names 2"),
        ("--hosts=-oProxyCommand=x", "ssh destinations"),
        ("--launcher ssh", "Add --hosts"),
        ("--launcher external --setup x", "nodes that you start yourself"),
        ("--jobid 5 --time 30", "already runs"),
        ("--last-call 5", "Give a range"),
        ("--node-rank 1", "an option of `nbdist join`"),
        ("--max_restarts=3", "a dead one is replaced"),
        ("--slurm-arg=-Mother", "neither follow the job nor cancel it"),
        ("--time 30 --slurm-arg=-t5", "also given in --slurm-arg"),
        ("--nnodes 2 --time 5 --master-addr localhost", "its own loopback"),
        ("--time soon", "H:MM:SS"),
        ("--partition 'a\nb'", "one line"),
        ("--slurm-arg=reboot", "one Slurm option"),
        ("--slurm-arg=--ntasks=16", "Use --nproc"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_reason(line, reason):
    with pytest.raises(OptionError, match=reason):
        read(line)


@pytest.mark.parametrize(
    "line",
    [
        "--nnodes 1:3 --last-call 5 --time 90 --gpus-per-node a100:4 --slurm-arg='--comment=a b'",
        "--hosts a,me@b --rdzv-backend c10d --rdzv-endpoint '[::1]:29400' --interface ib0,eth0",
    ],
)
def test_options_are_spelled_so_that_they_read_back_the_same(line):
    assert read(spell_options(read(line).given())) == read(line)


def test_a_fixed_size_replaces_an_earlier_last_call():
    assert "last_call" not in read("--nnodes 2", over=read("--nnodes 1:3 --last-call 5")).given()


def test_a_later_launcher_replaces_the_options_of_an_earlier_one():
    site = read("--partition gpu --nnodes 2 --nproc 4 --mem 8G")
    assert read("--launcher local", over=site).given() == {"nproc": 4, "launcher": "local"}
    assert named_launcher(read("--hosts a", over=site)) == "ssh"
    assert (read("--jobid 7", over=site).partition, read("--jobid 7", over=site).mem) == (
        None,
        "8G",
    )
