import contextlib
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nbdist
from nbdist import cli
from nbdist.options.cluster import CLUSTER_OPTIONS
from nbdist.options.presets import asked_of, resolve

CLEAN = """\
format = 1
nproc = 2
start-timeout = 90

[env]
A = 1

[presets.big]
nproc-per-node = 4
gpus = [0, 1, 2, 3]
env = { B = "two" }
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The project's file, which is a folder above the working one."""
    (tmp_path / "project/notebooks").mkdir(parents=True)
    (tmp_path / "config/nbdist").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project/notebooks")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "project/nbdist.toml"


@pytest.fixture
def personal(tmp_path):
    return tmp_path / "config/nbdist/nbdist.toml"


def test_flags_win_over_the_preset_then_the_project_then_the_user(project, personal):
    personal.write_text('nproc = 1\nthreads = 1\nbackend = "none"\nbind = "none"')
    project.write_text('nproc = 2\nthreads = 2\nbackend = "gloo"\n[presets.p]\nnproc=3\nthreads=3')
    options = resolve({"preset": "p", "nproc": 4})
    assert {name: (v, options.sources[name]) for name, v in options.given().items()} == {
        "nproc": (4, "flag"),
        "preset": ("p", "flag"),
        "threads": (3, f"preset p in {project}"),
        "backend": ("gloo", str(project)),
        "bind": ("none", str(personal)),
    }


def test_variables_add_up_and_each_keeps_its_source(project):
    project.write_text(CLEAN)
    options = resolve({"preset": "big", "env": {"C": "3"}})
    assert options.env == {"A": "1", "B": "two", "C": "3"}
    assert options.sources["env"] == f"A: {project}; B: preset big in {project}; C: flag"
    project.write_text(CLEAN.replace("two", "edited").replace("A = 1", ""))
    assert resolve({}, options).env == {"B": "edited", "C": "3"}


def test_a_restart_adds_to_the_variables_and_a_cell_may_name_some_of_them():
    running = resolve({"env": {"A": "1", "B": "2"}})
    assert resolve({"env": {"B": "4", "C": "3"}}, running).env == {"A": "1", "B": "4", "C": "3"}
    assert resolve({"env": {}}, running).env == {}
    assert asked_of(running, {"env": {"A": "1"}}) == {"env": running.env}


def test_a_flag_displaces_what_cannot_stand_beside_it(project):
    project.write_text(CLEAN)
    assert resolve({"preset": "big", "device": "cpu"}).gpus is None
    project.write_text('partition = "gpu"\ntime = 01:30:00\nnnodes = "1:2"\nlast-call = 5')
    assert resolve({}).time == "01:30:00"
    assert resolve({"launcher": "local"}).given() == {"launcher": "local"}


def test_a_restart_keeps_flags_unless_a_new_preset_sets_them(project):
    project.write_text(CLEAN + "[presets.small]\nthreads = 1")
    first = resolve({"nproc": 3, "bind": "none"})
    assert resolve({}, first) == first
    big = resolve({"preset": "big"}, first)
    assert (big.nproc, big.bind) == (4, "none")
    small = resolve({"preset": "small"}, big)
    assert (small.nproc, small.gpus, small.env, small.bind) == (2, None, {"A": "1"}, "none")


def test_a_cell_may_repeat_the_options_that_started_the_cluster(project):
    project.write_text(CLEAN)
    flags = {"preset": "big", "nproc": 3, "env": {"C": "3"}}
    running = resolve(flags)
    for again in (flags, {"preset": "big"}, {"env": {"C": "3"}}):
        assert asked_of(running, again).items() <= running.given().items()
    assert asked_of(resolve({}), {"preset": "big"})["nproc"] == 4


def test_the_file_may_choose_a_preset_and_paths_start_at_its_folder(project):
    project.write_text('preset = "p"\n[presets.p]\npython = ".venv/bin/python"\nkeep = "false"')
    options = resolve({})
    assert (options.python, options.keep) == (str(project.parent / ".venv/bin/python"), None)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("-", "_").encode(),
        CLEAN.replace("= 4", '= "4"').replace("90", '"90"').replace("= 1\n", '= "1"\n').encode(),
        CLEAN.replace("[0, 1, 2, 3]", '"0-3"').encode(),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "underscores", "quoted numbers", "range"],
)
def test_a_file_saved_another_way_reads_as_a_clean_one(project, saved):
    project.write_bytes(saved)
    assert resolve({"preset": "big"}).given() == {
        "nproc": 4,
        "start_timeout": 90,
        "gpus": (0, 1, 2, 3),
        "env": {"A": "1", "B": "two"},
        "preset": "big",
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("npoc = 2", ["no option npoc", "Did you mean nproc?"]),
        ("[presets.unused]\nnproc = 2.5", ["[presets.unused]", "nproc takes a whole number"]),
        ("nproc = true", ["nproc takes", "True"]),
        ("setup = [1]", ["setup takes", "[1]"]),
        ("env = { A = [1] }", ["env.A takes"]),
        ("[big]\nnproc = 2", ["[big]", "[presets.NAME]"]),
        ("[preset.big]\nnproc = 2", ["[preset]", "[presets.NAME]"]),
        ("[presets]\nnproc = 2", ["[presets.NAME]"]),
        ("nproc = 2\nnproc_per_node = 3", ["twice"]),
        ("backend = gloo", ["line 1", "in quotes"]),
        ("format = 2", ["format 2", "Upgrade"]),
        ("\nbackend = \u201cgloo\u201d", ["Line 2", "LEFT DOUBLE QUOTATION MARK"]),
        ("nproc\u00a0= 2", ["NO-BREAK SPACE"]),
        ('setup = "module\u00a0load"', ["setup", "NO-BREAK SPACE"]),
        ('gpus = "0\u20133"', ["gpus", "EN DASH"]),
        ("# caf\udce9", ["Line 1 is not UTF-8"]),
        ('device = "cpu"\ngpus = 0', ["--gpus comes from"]),
        ('hosts = "a"\nmem = "1G"', ["--hosts comes from", "--mem comes from"]),
    ],
)
def test_a_fault_is_named_with_its_file(project, text, words):
    project.write_text(text, errors="surrogateescape")
    with pytest.raises(nbdist.OptionError) as refusal:
        resolve({})
    for word in [str(project), *words]:
        assert word in str(refusal.value)


def test_a_missing_preset_says_where_it_was_looked_for(project, personal):
    with pytest.raises(nbdist.OptionError, match=f"no nbdist.toml .* {personal.parent}"):
        resolve({"preset": "bg"})
    project.write_text(CLEAN)
    with pytest.raises(nbdist.OptionError, match=f"{project}.\nDid you mean big"):
        resolve({"preset": "bg"})


def test_a_strangers_file_in_an_open_folder_is_refused(project, monkeypatch):
    project.write_text('setup = "true"')
    if os.getuid() == 0:
        os.chown(project, 12345, -1)
    else:
        monkeypatch.setattr(os, "getuid", lambda: project.stat().st_uid + 1)
    assert resolve({}).setup == "true"
    project.parent.chmod(0o1777)
    with pytest.raises(nbdist.OptionError, match="another user's"):
        resolve({})


keys = st.sampled_from(["format", "presets", "presets.a", *(o.name for o in CLUSTER_OPTIONS)])
literals = st.sampled_from(
    ["1", "-1", "nan", "true", '""', '"a"', '"\\u0000/"', "[]", "[[1]]", "{}", "{a=1}", "01:30:00"]
)
lines = st.builds("{} = {}".format, keys, literals) | st.text(max_size=8)


@settings(suppress_health_check=list(HealthCheck), deadline=None, derandomize=True)
@given(st.lists(lines, max_size=3).map(lambda each: "\n".join(each).encode()) | st.binary())
def test_any_file_gives_options_or_our_own_error(project, data):
    project.write_bytes(data)
    with contextlib.suppress(nbdist.OptionError):
        assert all(str(project) in source for source in resolve({}).sources.values())


@pytest.mark.parametrize(
    ("argv", "character"),
    [
        (["\u2014nproc", "2"], "EM DASH"),
        (["-\u2013nproc", "2"], "EN DASH"),
        (["--nproc\u00a02"], "NO-BREAK SPACE"),
        (["--nproc", "2\u200b"], "ZERO WIDTH SPACE"),
        (["--gpus", "0\u20133"], "EN DASH"),
        (["--from=\u201cmy", "machine.json\u201d"], "LEFT DOUBLE QUOTATION MARK"),
        (["--nproc", "2", "#", "two"], "'#'"),
    ],
)
def test_options_pasted_into_a_terminal_get_the_character_named(argv, character, capsys):
    assert cli.main(["topology", *argv]) == 2
    assert character in capsys.readouterr().err
