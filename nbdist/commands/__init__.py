"""The commands of `%nbdist` and `nbdist`. They are loaded together, so heavy imports are lazy."""
