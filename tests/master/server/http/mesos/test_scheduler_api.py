import asyncio
import json

import aiohttp
import pytest

from prorata_core import limits
from prorata_core.wire import scheduler_pb2
from prorata_master.server.http.mesos import streams
from tests.mesos_client import (
    SCHEDULER,
    Stream,
    call,
    capabilities,
    eventually,
    group,
    launch,
    scalar,
    subscribe,
    task,
)

PROTOBUF = "application/x-protobuf"


async def test_a_framework_subscribes_runs_a_task_and_tears_down(client, agent):
    framework = await client.subscribe(field_of_a_later_mesos={"x": 1})
    assert framework.response.headers["Transfer-Encoding"] == "chunked"
    assert framework.response.content_type == "application/json"
    assert framework.subscribed["master_info"]["version"] == "1.11.0"

    offer = await framework.launch("t", "exit 3")
    assert [event["type"] for event in framework.seen] == ["SUBSCRIBED", "HEARTBEAT", "OFFERS"]
    assert scalar("cpus", 4, role="*") in offer["resources"]
    status = await framework.status("t")
    assert status["state"] == "TASK_FAILED"
    assert "3" in status["message"]
    assert "exit_code" not in status
    assert status["executor_id"] == {"value": "t"}

    assert (await framework.call("TEARDOWN")).status == 202
    assert "ERROR" not in [event["type"] for event in await framework.rest()]
    assert (await framework.call("REVIVE")).status == 400


@pytest.mark.parametrize("in_group", [False, True])
@pytest.mark.parametrize(("can", "first"), [((), ["TASK_STARTING"]), (("PIPELINED_UPDATES",), [])])
async def test_a_command_is_starting_and_then_running(client, agent, in_group, can, first):
    framework = await client.subscribe(capabilities=capabilities(*can))
    offer = await framework.offer()
    await framework.accept(offer, (group if in_group else launch)(task(offer, "t", "true")))
    await framework.status("t")

    seen = [event["update"]["status"] for event in framework.seen if "update" in event]
    assert [status["state"] for status in seen] == [*first, "TASK_RUNNING", "TASK_FINISHED"]
    assert len({status["uuid"] for status in seen}) == len(seen)
    assert seen[0]["container_status"] == seen[-2]["container_status"]
    assert seen[0]["source"] == "SOURCE_EXECUTOR"
    assert seen[0]["executor_id"] == {"value": "pod" if in_group else "t"}


async def test_an_old_framework_gets_the_old_reservations_and_task_lost(client, agent):
    framework = await client.subscribe("ads-team", role="eng")
    reserved = scalar("cpus", 1, role="eng", reservation={"principal": "ads-team"})
    stale = await framework.offer()
    await framework.accept(stale, call("RESERVE", {"resources": [reserved]}))

    await framework.next("OFFERS", lambda body: reserved in body["offers"][0]["resources"])
    await framework.accept(stale, launch(task(stale, "t", "true")))
    lost = await framework.status("t")
    assert (lost["state"], lost.get("executor_id")) == ("TASK_LOST", None)


async def test_protobuf_works_in_both_directions(client):
    headers = {"Content-Type": PROTOBUF, "Accept": PROTOBUF}
    message = scheduler_pb2.Call(type="SUBSCRIBE")
    message.subscribe.framework_info.user = message.subscribe.framework_info.name = "reports"
    response = await client.open(
        "POST", SCHEDULER, data=message.SerializeToString(), headers=headers
    )
    assert response.content_type == PROTOBUF
    subscribed = scheduler_pb2.Event.FromString(await Stream(response).record()).subscribed
    assert not subscribed.master_info.HasField("epoch")

    message = scheduler_pb2.Call(type="SUPPRESS", framework_id=subscribed.framework_id)
    headers["Mesos-Stream-Id"] = response.headers["Mesos-Stream-Id"]
    answer = await client.request(
        "POST", SCHEDULER, data=message.SerializeToString(), headers=headers
    )
    assert (answer.status, answer.body) == (202, b"")


async def test_malformed_requests_get_the_status_that_mesos_gives(client):
    as_json = {"Content-Type": "application/json"}
    for status, options in [
        (400, {"data": b"{}", "skip_auto_headers": ["Content-Type"]}),
        (415, {"data": "{}"}),
        (400, {"data": "{", "headers": as_json}),
        (400, {"data": b"\xff\xff", "headers": {"Content-Type": PROTOBUF}}),
        (400, {"json": []}),
        (400, {"json": call("SUBSCRIBE")}),
        (400, {"json": call("SUBSCRIBE", {"framework_info": {"name": "no user"}})}),
        (400, {"json": subscribe() | {"framework_id": {"value": "elsewhere"}}}),
        (400, {"json": subscribe(), "headers": {"Mesos-Stream-Id": "old"}}),
        (400, {"json": subscribe(role="eng", principal="sales-team"), "principal": "ads-team"}),
        (406, {"json": subscribe(), "headers": {"Accept": "text/html"}}),
        (400, {"json": call("REVIVE")}),
    ]:
        answer = await client.request("POST", SCHEDULER, **options)
        assert (answer.status, answer.text.count("\n")) == (status, 1), options
    assert (await client.request("GET", SCHEDULER)).status == 405
    assert await client.ask("GET_FRAMEWORKS") == {}


async def test_each_call_gets_its_own_outcome(client):
    framework = await client.subscribe("ads-team", role="eng")
    info = {"id": framework.id, "user": "", "name": "renamed", "role": "eng"}
    for status, kind, body, options in [
        (202, "REVIVE", None, {}),
        (202, "KILL", {"task_id": {"value": "unknown"}}, {}),
        (200, "UPDATE_FRAMEWORK", {"framework_info": info}, {}),
        (403, "UPDATE_FRAMEWORK", {"framework_info": info | {"role": "sales"}}, {}),
        (400, "KILL", None, {}),
        (400, "DANCE", None, {}),
        (501, "ACCEPT_INVERSE_OFFERS", {"inverse_offer_ids": []}, {}),
        (400, "TEARDOWN", None, {"headers": {}}),
        (400, "TEARDOWN", None, {"headers": {"Mesos-Stream-Id": "guessed"}}),
        (403, "TEARDOWN", None, {"principal": "sales-team"}),
        (202, "SUPPRESS", None, {}),
    ]:
        assert (await framework.call(kind, body, **options)).status == status, (kind, options)


async def test_a_refused_subscription_is_one_error_event(client):
    removed = await client.subscribe()
    await removed.call("TEARDOWN")
    for principal, info, words in [
        ("admin", {"id": removed.id}, "Framework has been removed"),
        ("admin", {"role": "a//b"}, "a//b"),
        ("ads-team", {"role": "sales"}, "may not use the role sales"),
    ]:
        framework = await client.try_subscribing(principal, **info)
        (event,) = await framework.rest()
        assert (framework.response.status, event["type"]) == (200, "ERROR")
        assert words in event["error"]["message"]


async def test_a_second_subscription_takes_over_from_the_first(client):
    first = await client.subscribe()
    second = await client.subscribe(id=first.id)
    assert (await first.rest())[-1] == call("ERROR", {"message": "Framework failed over"})
    assert (await first.call("REVIVE")).status == 400
    assert (await second.call("REVIVE")).status == 202


async def test_closing_the_stream_disconnects_the_framework(client):
    framework = await client.subscribe(failover_timeout=60)
    events = await client.watch()
    framework.response.close()
    assert not (await events.next("FRAMEWORK_UPDATED"))["framework"]["connected"]
    assert (await framework.call("REVIVE")).status == 403


async def test_a_stopping_master_looks_like_a_failover_and_not_an_error(master, client):
    framework = await client.subscribe()
    await master.engine.stop()
    assert "ERROR" not in [event["type"] for event in await framework.rest()]
    with pytest.raises(aiohttp.ClientConnectionError):
        await framework.call("REVIVE")
    assert (await client.try_subscribing(id=framework.id)).response.status == 503


async def test_a_borrower_hears_of_preemption_in_mesos_terms_alone(client, agent):
    lend = {"roles": [{"role": "eng", "burst_revocable": True}]}
    assert (await client.operate("UPDATE_ROLES", lend)).status == 200
    borrower = await client.subscribe(role="eng", capabilities=capabilities("REVOCABLE_RESOURCES"))
    offer = await borrower.offer()
    await borrower.accept(offer, launch(task(offer, "t", "sleep 99", resources=offer["resources"])))
    await borrower.running("t")

    quota = {"role": "sales", "guarantees": {"cpus": {"value": 4}}}
    await client.operate("UPDATE_QUOTA", {"quota_configs": [quota]})
    _claimant = await client.subscribe(role="sales")
    assert (await borrower.status("t"))["reason"] == "REASON_CONTAINER_PREEMPTED"
    assert "PREEMPTION" not in [event["type"] for event in borrower.seen]


async def test_a_stream_that_is_never_read_is_cut_off(master, client, monkeypatch):
    monkeypatch.setattr(limits, "BACKLOG_BYTES", 2 << 20)
    monkeypatch.setattr(streams, "LAST_WORDS_SECONDS", 0)
    _, writer = await asyncio.open_connection("127.0.0.1", master.http_port)
    writer.transport.pause_reading()
    body = json.dumps(call("SUBSCRIBE"))
    writer.write(
        f"POST /api/v1 HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer token-of-admin\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    framework = await client.subscribe()
    info = {"id": framework.id, "user": "", "name": "x" * 500_000}

    async def cut_off():
        """A write to a connection that the other side has dropped fails."""
        assert (await framework.call("UPDATE_FRAMEWORK", {"framework_info": info})).status == 200
        writer.write(b"\r\n")
        return writer.is_closing()

    await eventually(cut_off)
    with pytest.raises(ConnectionError):
        await writer.wait_closed()


async def test_an_operations_status_is_kept_until_it_is_acknowledged(client, agent):
    framework = await client.subscribe(role="eng")
    reserved = scalar("cpus", 1, role="eng", reservation={})
    named = {"operation_id": {"value": "op"}}

    async def reconciled():
        await framework.call("RECONCILE_OPERATIONS", {"operations": [named]})
        return (await framework.next("UPDATE_OPERATION_STATUS"))["status"]["state"]

    reserve = call("RESERVE", {"resources": [reserved]}) | {"id": named["operation_id"]}
    await framework.accept(await framework.offer(), reserve)
    status = (await framework.next("UPDATE_OPERATION_STATUS"))["status"]
    assert status["converted_resources"] == [reserved | {"allocation_info": {"role": "eng"}}]
    assert await reconciled() == "OPERATION_FINISHED"
    await framework.call("ACKNOWLEDGE_OPERATION_STATUS", named | {"uuid": status["uuid"]["value"]})
    assert await reconciled() == "OPERATION_UNKNOWN"
