"""The controller of nodes: an agent for each of Ray's, and demand for its autoscaler."""
