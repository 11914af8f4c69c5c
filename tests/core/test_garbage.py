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


RESTARTS = """
import asyncio, gc, weakref
from prorata_core import garbage
from prorata_core.errors import Unavailable
from prorata_core.runtime import Clock
from prorata_core.settings import parse_settings
from prorata_core.store import MemoryStore
from prorata_core.wire.common_pb2 import MasterInfo
from prorata_master.server.engine import Engine

async def main():
    garbage.collect_in_short_pauses()
    engine = Engine(parse_settings({}), MasterInfo(), MemoryStore(), Clock())
    old = weakref.ref(engine.core.state)
    gc.collect()
    engine._start_again(Unavailable("a bug"))
    assert not old()

asyncio.run(main())
"""


def test_a_master_that_starts_again_frees_all_that_it_knew():
    subprocess.run([sys.executable, "-c", RESTARTS], check=True)
