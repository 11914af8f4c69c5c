"""Python's cycle collector, in a process that is ours alone and lives long."""

import gc

_YOUNG_OBJECTS = 50_000


def collect_seldom() -> None:
    """By default it runs every 700 objects, and in time walks all that Ray has imported."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
