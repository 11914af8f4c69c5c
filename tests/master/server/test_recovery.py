"""After any bug the master starts again from its store, and no caller can keep it at that."""

import asyncio
import contextlib

import pytest

from prorata_core.access import ADMIN
from prorata_core.errors import ProrataError, StorageError, Unavailable
from prorata_core.settings import parse_settings
from prorata_core.store import MemoryStore
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import master_pb2, scheduler_pb2
from prorata_master.protocol import Master, calls
from prorata_master.protocol.resources import roles
from prorata_master.protocol.state.events import OperatorCalled
from prorata_master.server.backoff import source_of
from prorata_master.server.engine import Engine
from prorata_sim.clock import VirtualClock, VirtualLoop

Call = master_pb2.Call
COMMIT_SECONDS = 0.01
REVIVE = scheduler_pb2.Call(type="REVIVE")


@pytest.fixture
def run():
    loop, store = VirtualLoop(lambda: COMMIT_SECONDS), MemoryStore()
    store.blocks = True
    engine = Engine(parse_settings({}), pb.MasterInfo(), store, VirtualClock(loop))
    yield lambda scenario: loop.run(scenario(engine))
    engine.validate()
    loop.run(engine.stop())
    loop.close()


def weigh(engine, role):
    weights = {"weight_infos": [{"role": role, "weight": 2}]}
    return engine.execute(ADMIN, Call(type="UPDATE_WEIGHTS", update_weights=weights))


async def weighted(engine):
    answer = await engine.execute(ADMIN, Call(type="GET_WEIGHTS"))
    return [info.role for info in answer.get_weights.weight_infos]


def fail_after_weighing(monkeypatch, role):
    def update(state, caller, call):
        roles.update_weights(state, caller, call)
        assert call.weight_infos[0].role != role

    monkeypatch.setitem(calls._SETTINGS_CHANGES, Call.UPDATE_WEIGHTS, update)


@contextlib.asynccontextmanager
async def subscribed(engine, name):
    call = scheduler_pb2.Call(
        type="SUBSCRIBE", subscribe={"framework_info": {"user": "", "name": name}}
    )
    with engine.link() as link:
        await engine.call(link, ADMIN, call)
        yield link


def test_an_event_that_was_half_applied_is_forgotten_though_the_state_is_sound(run, monkeypatch):
    async def scenario(engine):
        await weigh(engine, "kept")
        with pytest.raises(ProrataError, match="internal error"):
            await weigh(engine, "half")
        assert await weighted(engine) == ["kept"]

    fail_after_weighing(monkeypatch, "half")
    run(scenario)


def test_a_bug_in_a_late_piece_of_a_call_is_laid_to_that_call(run, monkeypatch):
    def fail_late(*_):
        yield from [None] * 1_000
        raise AssertionError

    async def scenario(engine):
        blamed = []
        monkeypatch.setattr(engine._backoff, "blame", lambda source, _: blamed.append(source))
        asking = asyncio.create_task(engine.execute(ADMIN, Call(type="GET_QUOTA")))
        await weigh(engine, "innocent")
        with pytest.raises(ProrataError, match="internal error"):
            await asking
        culprit = OperatorCalled(0, ADMIN, Call(type="GET_QUOTA"))
        assert blamed == [source_of(culprit, engine.core.state)]

    monkeypatch.setitem(calls._LONG_QUERIES, Call.GET_QUOTA, fail_late)
    run(scenario)


def test_the_work_for_a_caller_who_has_given_up_is_dropped(run, monkeypatch):
    async def scenario(engine):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.execute(ADMIN, Call(type="GET_QUOTA")), 0.05)
        assert not engine.core.state.long_calls

    monkeypatch.setitem(calls._LONG_QUERIES, Call.GET_QUOTA, lambda *_: iter([None] * 10**6))
    run(scenario)


def test_a_commit_that_is_under_way_counts_after_the_restart(run, monkeypatch):
    async def scenario(engine):
        innocent = asyncio.create_task(weigh(engine, "on-its-way"))
        await asyncio.sleep(COMMIT_SECONDS / 2)
        with pytest.raises(ProrataError, match="internal error"):
            await weigh(engine, "half")
        with pytest.raises(Unavailable):
            await innocent
        assert await weighted(engine) == ["on-its-way"]

    fail_after_weighing(monkeypatch, "half")
    run(scenario)


def test_a_record_that_cannot_be_encoded_is_a_bug_like_any_other(run, monkeypatch):
    async def scenario(engine):
        engine.core.state.effects.writes["role", "odd"] = {"weight": object()}
        with pytest.raises(Unavailable, match="internal error"):
            await weigh(engine, "lost")
        await weigh(engine, "later")
        assert await weighted(engine) == ["later"]

    run(scenario)


def test_it_waits_for_a_store_that_can_be_neither_written_nor_read(run, monkeypatch):
    def fail(*arguments):
        raise StorageError("the database is locked")

    async def scenario(engine):
        await weigh(engine, "kept")
        with monkeypatch.context() as patch:
            patch.setattr(MemoryStore, "commit", fail)
            patch.setattr(MemoryStore, "load", fail)
            with pytest.raises(StorageError):
                await weigh(engine, "refused")
            await asyncio.sleep(5)
            with pytest.raises(Unavailable):
                await weighted(engine)
        await asyncio.sleep(3)
        await weigh(engine, "later")
        assert await weighted(engine) == ["kept", "later"]

    run(scenario)


def bug_in_the_call(monkeypatch):
    def revive(state, framework, call):
        assert framework.info.name != "bad"

    monkeypatch.setitem(calls._SCHEDULER_CALLS, REVIVE.type, revive)


def bug_in_the_next_step(monkeypatch):
    def revive(state, framework, call):
        state.counters["poison"] += framework.info.name == "bad"

    def allocate(master):
        assert not master.state.counters["poison"]

    monkeypatch.setitem(calls._SCHEDULER_CALLS, REVIVE.type, revive)
    monkeypatch.setattr(Master, "_allocate", allocate)


@pytest.mark.parametrize("plant", [bug_in_the_call, bug_in_the_next_step])
def test_a_bad_call_that_is_repeated_leaves_others_served(run, monkeypatch, plant):
    async def keep_calling(engine, name, outcomes):
        while True:
            with contextlib.suppress(ProrataError):
                async with subscribed(engine, name) as link:
                    while not link.ended.is_set():
                        outcomes.append(False)
                        await engine.call(link, ADMIN, REVIVE)
                        outcomes[-1] = True
                        await asyncio.sleep(1)
            await asyncio.sleep(0.7)

    async def scenario(engine):
        good, bad, masters = [], [], set()
        callers = [keep_calling(engine, "good", good), keep_calling(engine, "bad", bad)]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(300), asyncio.TaskGroup() as group:
                for caller in callers:
                    group.create_task(caller)
                while True:
                    masters.add(engine.info.id)
                    await asyncio.sleep(0.25)
        assert len(masters) <= 7  # It is tried again after 10, 20, 40 and 80 seconds.
        assert sum(good) > 280
        assert len(bad) > 300
        assert not any(bad)

    plant(monkeypatch)
    run(scenario)
