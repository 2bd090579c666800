"""One module for each `%nbdist` command, with `run(shell, argv)`."""
