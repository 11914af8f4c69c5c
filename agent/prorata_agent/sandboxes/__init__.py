"""The directories that tasks run in: filling them, reading them and removing them."""
