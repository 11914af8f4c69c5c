"""One file that holds a cluster's stores, working directories and credentials."""
