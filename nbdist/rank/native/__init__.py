"""Below Python: this process's threads, and torch's C++ objects."""
