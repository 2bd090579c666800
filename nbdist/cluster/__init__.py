"""The kernel's handle on a cluster."""
