"""Ways to run a task. A driver turns a launch into the process that the supervisor is to start.

The supervisor does the rest for every driver alike: limits, output, signals and recovery.
"""
