"""Starting, keeping and ending a cluster: Ray, the service actors and the home."""
