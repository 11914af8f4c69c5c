"""What runs in each replica of a job that has a Ray cluster of its own."""
