"""The process beside the kernel that coordinates a cluster."""
