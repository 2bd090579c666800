"""One module for each `%nbdist` command, with `run(shell, argv)`."""

from nbdist.subcommands import Subcommands

COMMANDS = Subcommands(__name__, "%nbdist")
