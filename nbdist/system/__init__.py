"""The operating system: processes, the environment, the network and memory."""
