"""How the master knows the job queue among its frameworks, and what the queue tells it."""

FRAMEWORK_KEY = "prorata.io/jobs"
ADDRESS_LABEL = "prorata.io/jobs-address"
"""Where the master relays users' calls."""
PROBLEM_LABEL = "prorata.io/jobs-problem"
"""What is wrong with the queue's store, while something is."""
