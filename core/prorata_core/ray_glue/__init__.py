"""Starting, finding and ending Ray. Only `private*`, `driver` and `node_process` import it."""

NAMESPACE = "prorata"
"""The namespace of every actor and placement group of ours."""

NODE_LABEL = "prorata.io/node"
"""Names a node across restarts, which its Ray id does not."""
