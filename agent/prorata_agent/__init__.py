"""The agent: reports one node's resources and runs tasks on it."""
