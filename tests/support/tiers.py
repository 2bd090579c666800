"""Which tests `make test` runs, which may run side by side, and in what order.

A test is pure if neither it, its fixtures nor their helpers start a process. Every pure test gets
the mark `everyday`, and so does one real pass over each main feature.
"""

import fcntl
import functools
import inspect
import os
import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]

# The passes over hangs carry the mark themselves. A name without [parameters] means all of them.
REAL_PASSES = {
    "cluster/test_client.py": ["test_the_ranks_are_ipyparallel_engines"],
    "cluster/test_privacy.py": ["test_a_client_without_the_keys_is_turned_away"],
    "cluster/test_running.py": [
        "test_ranks_have_their_names_and_a_ready_group",
        "test_an_error_names_its_ranks_and_keeps_the_variables",
    ],
    "cluster/test_transfer.py": ["test_tensors_of_any_dtype_go_there_and_back"],
    "export/test_export.py": ["test_fsdp2_gives_the_same_losses_in_the_notebook_and_in_its_script"],
    "head/saves/test_same_size.py": ["test_training_goes_on_bit_for_bit_in_empty_ranks[fsdp2]"],
    "head/test_resize.py": ["test_below_the_minimum_ranks_are_kept_until_a_node_comes"],
    "head/values/test_diff.py": ["test_a_hidden_nan_is_named"],
    "metrics/test_log.py": ["test_points_go_on_over_cells_until_they_are_cleared"],
    "notebook/test_background.py": ["test_a_background_cell_frees_the_kernel_and_keeps_its_output"],
    "notebook/test_magics.py": [
        "test_output_is_folded_and_in_rank_order_whoever_finishes_first",
        "test_an_interrupt_stops_all_ranks_and_fails_the_cell",
        "test_functions_and_classes_from_cells_travel_both_ways",
    ],
    "notebook/test_panel.py": ["test_heal_replaces_a_dead_rank"],
    "notebook/test_placement_commands.py": [
        "test_every_thread_of_a_rank_has_the_mask_that_is_shown",
        "test_doctor_asks_the_live_ranks",
    ],
    "notebook/test_presets.py": ["test_a_preset_starts_the_cluster_and_status_names_each_source"],
    "notebook/test_prompts.py": ["test_one_rank_is_debugged_while_the_others_wait_in_a_collective"],
    "rank/numerics/test_check_nan.py": [
        "test_the_peers_are_freed_and_the_next_step_works[cpu-ddp]"
    ],
    "test_cli.py": ["test_the_demo_trains_on_eight_ranks"],
    "timings/test_collectives.py": ["test_each_collective_has_the_bandwidths_of_nccl_tests"],
    "timings/test_p2p.py": [
        "test_every_pair_is_timed_at_every_size_and_an_even_cluster_gets_no_alarm"
    ],
    "timings/test_profile.py": ["test_the_magic_shows_one_output_and_the_command_saves_it"],
    "timings/test_trace.py": ["test_it_tells_who_sent_how_much_to_whom"],
}

# A fixture that is asked for by name may be any.
_STARTS_A_PROCESS = re.compile(
    r"\b(nbdist\.start|Kernel|Joining|running_pool|Jupyter|subprocess\.\w+|getfixturevalue)\("
)
_ASKS_FOR_SLURM = re.compile(r'getfixturevalue\(.*"(slurm|ssh_hosts)"')

# The file, the function and the full name of each test, before any is deselected.
COLLECTED = pytest.StashKey[list]()
_ON_SLURM = pytest.StashKey[bool]()


@functools.cache
def _source(function):
    """With that of the helpers that it calls."""
    texts, todo = {}, [function]
    while todo:
        function = inspect.unwrap(todo.pop())
        function = getattr(getattr(function, "hypothesis", None), "inner_test", function)
        if (
            inspect.isfunction(function)
            and function not in texts
            and Path(function.__code__.co_filename).is_relative_to(TESTS)
        ):
            texts[function] = inspect.getsource(function)
            called = re.findall(r"(?<![.\w])(\w+)\(", texts[function])
            todo += filter(inspect.isfunction, map(function.__globals__.get, called))
    return "".join(texts.values())


def _all_that_runs(item):
    fixtures = [each.func for same in item._fixtureinfo.name2fixturedefs.values() for each in same]
    return "".join(map(_source, [item.function, *fixtures]))


def _is_real_gpu_test(item):
    return item.get_closest_marker("gpu") and "GPU_TESTBED_STATE" not in os.environ


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    config.stash[COLLECTED] = []
    takes_turns = set()
    for item in items:
        if not (isinstance(item, pytest.Function) and item.path.is_relative_to(TESTS)):
            continue
        file, source = str(item.path.relative_to(TESTS)), _all_that_runs(item)
        config.stash[COLLECTED].append((file, item.originalname, item.name))
        on_slurm = "slurm" in item.fixturenames or _ASKS_FOR_SLURM.search(source)
        item.stash[_ON_SLURM] = bool(on_slurm)
        is_pure = not (on_slurm or _STARTS_A_PROCESS.search(source))
        if is_pure or {item.name, item.originalname} & set(REAL_PASSES.get(file, ())):
            item.add_marker("everyday")
        # There is one Slurm test bed and one set of GPUs, so one worker has all their tests. The
        # others go by file, whose tests share their fixtures.
        if on_slurm or _is_real_gpu_test(item):
            takes_turns.add(item)
        if config.pluginmanager.has_plugin("xdist"):
            item.add_marker(pytest.mark.xdist_group("turns" if item in takes_turns else file))
    result = yield  # pytest deselects by mark, and puts tests with the same fixtures together

    def order(item):
        telling = item.get_closest_marker("telling") and item.get_closest_marker("gpu")
        # The longest queue must begin first, or the other workers wait for it in the end.
        return not telling, not (item in takes_turns and hasattr(config, "workerinput"))

    items.sort(key=order)
    return result


@pytest.hookimpl(wrapper=True, tryfirst=True)  # first, so that the wait is outside the timeout
def pytest_runtest_protocol(item):
    """Two runs of pytest in one checkout take turns on the Slurm test bed too."""
    if not item.stash.get(_ON_SLURM, False):
        return (yield)
    with (TESTS / "slurm-testbed").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return (yield)
