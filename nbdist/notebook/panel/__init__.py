"""The kernel's side of `%nbdist panel`."""
