"""Ray's Jobs API: from its requests to jobs, and from jobs to its answers."""
