"""One module for each `%nbdist` command, with `run(shell, argv)`."""

from nbdist.commands.registry import Subcommands

COMMANDS = Subcommands(__name__, "%nbdist")
