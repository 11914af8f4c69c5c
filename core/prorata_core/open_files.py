"""The limit on a process's open files, which a login shell sets to 1,024."""

import resource


def allow_most_open_files() -> int:
    """Raise the soft limit to the hard one, and return that."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most
