"""Python's cycle collector, in a process that is ours alone and lives long."""

import gc

_YOUNG_OBJECTS = 50_000


def collect_seldom() -> None:
    """By default the collector runs every 700 objects, and walks all that Ray has imported."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
