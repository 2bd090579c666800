import subprocess
import sys

import pytest

import nbdist
from nbdist.cli import TERMINAL
from nbdist.commands.registry import COMMANDS
from nbdist.notebook.commands import NOTEBOOK


@pytest.mark.parametrize("table", [NOTEBOOK, TERMINAL], ids=lambda table: table.program)
def test_no_command_hides_another_and_each_refuses_an_unknown_option(table):
    defined = sorted(each.name for each in COMMANDS if table.where in each.where)
    assert defined == list(table.commands)
    for name in defined:
        with pytest.raises(nbdist.OptionError, match="There is no option --unheard-of"):
            table.run(name, ["--unheard-of"], namespace={})


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("nbdist.cli", {"IPython", "zmq", "nbdist.cluster", "nbdist.node"}),
        ("nbdist.notebook.magics", {"nbdist.commands"}),
        ("nbdist.notebook.commands", {"torch", "nbdist.doctor", "nbdist.export", "anywidget"}),
    ],
)
def test_what_a_command_needs_is_imported_only_when_it_runs(module, unwanted):
    code = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert unwanted.intersection(imported) == set()
