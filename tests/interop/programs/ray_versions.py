"""Says what the driver, and a worker on each node, find of their runtime environment."""

import json
import os
from pathlib import Path

import ray


def found():
    import helpers
    import teamlib
    import wheeled

    return [
        teamlib.VERSION,
        wheeled.VERSION,
        helpers.NAME,
        os.environ["GREETING"],
        Path("data.txt").read_text(),
    ]


ray.init()
task = ray.remote(lambda: [*found(), os.environ["HOOKED"]])
nodes = [{"ray.io/node-id": node["NodeID"]} for node in ray.nodes()]
workers = ray.get([task.options(label_selector=node).remote() for node in nodes])
print(json.dumps({"driver": found(), "workers": workers}))
