"""Replaying a recorded workload through the production master, to try a policy before using it."""
