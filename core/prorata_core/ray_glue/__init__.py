"""Starting, finding and ending Ray. Only `private*`, `driver` and `node_process` import it."""

NAMESPACE = "prorata"
"""The namespace of every actor and placement group of ours."""

NODE_LABEL = "prorata.io/node"
"""Names a node across restarts, which its Ray id does not."""

DEPLOYMENT_KEY = b"deployment"
"""In Ray's key-value store: the id of the head node that `up` placed our actors on, or `DOWN`."""

DOWN = "down"
