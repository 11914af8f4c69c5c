import subprocess
import sys

PROGRAM = """
import gc, sys, weakref
from prorata_core import garbage

class Node:
    def __init__(self):
        self.itself = self

garbage.collect_in_short_pauses()
blocks, walked = sys.getallocatedblocks(), []
gc.callbacks.insert(0, lambda phase, _: walked.append(len(gc.get_objects())))
nodes = [Node() for _ in range(300_000)]
assert len(walked) > 8 and max(walked) < 60_000, walked

old = weakref.ref(nodes[0])
del nodes
assert garbage.sweep_if_grown(10 * blocks + 10**6) and old()
assert garbage.sweep_if_grown(blocks) < 1.5 * blocks and not old()
"""


def test_a_collection_walks_only_what_is_new_and_a_sweep_frees_old_cycles():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
