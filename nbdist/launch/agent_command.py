"""The command that starts an agent, whatever carries it to the node."""

from nbdist.system.processes import python_command

# The setup command is an argument, not part of the script. It gets no input, because the agent's
# config waits there. Under bash, `module` and `source` work as they do in a job script. It is all
# one line, since ssh may hand it to a csh.
_WITH_SETUP = (
    'setup=$1; shift; run_setup() { eval "$setup"; }; run_setup </dev/null || '
    '{ status=$?; echo "--setup failed with status $status" >&2; exit $status; }; exec "$@"'
)


def agent_command(python: str, setup: str | None) -> list[str]:
    return after_setup(setup, python_command(python, "nbdist.node.boot"))


def after_setup(setup: str | None, command: list[str]) -> list[str]:
    return ["bash", "-c", _WITH_SETUP, "nbdist-setup", setup, *command] if setup else command
