"""How the master knows the job queue among its frameworks, and what the queue tells it."""

from prorata_core.errors import StorageError

FRAMEWORK_KEY = "prorata.io/jobs"
ADDRESS_LABEL = "prorata.io/jobs-address"
"""Where the master relays users' calls."""
PROBLEM_LABEL = "prorata.io/jobs-problem"
"""What is wrong with the queue's store, while something is."""


class Unsaved(StorageError):
    """From the queue's `checkpoint`: it holds up nothing, so that tasks can still be killed.

    The driver drops the batch's launches, which end as lost ones do, and acknowledges a task's
    last update after the next `checkpoint` that returns.
    """
