from prorata_core.wire import master_pb2
from tests.mesos_client import call, capabilities, eventually, scalar

NOBODY = {"value": "nobody"}


async def test_weights_and_quota_are_set_and_read_back(client):
    weights = [{"role": "eng", "weight": 2.5}]
    answer = await client.operate("UPDATE_WEIGHTS", {"weight_infos": weights})
    assert (answer.status, answer.body) == (200, b"")
    assert await client.ask("GET_WEIGHTS") == {"weight_infos": weights}

    quota = {"role": "eng", "guarantees": {"cpus": {"value": 1}}, "limits": {"cpus": {"value": 2}}}
    assert (await client.operate("UPDATE_QUOTA", {"quota_configs": [quota]})).status == 200
    assert (await client.ask("GET_QUOTA"))["status"]["configs"] == [quota]


async def test_reservations_volumes_and_draining(client, agent):
    async def described():
        return (await client.ask("GET_AGENTS"))["agents"][0]

    where = {"agent_id": (await described())["agent_info"]["id"]}
    disk = scalar("disk", 10, role="eng", reservation={"principal": "admin"})
    mount = {"container_path": "data", "mode": "RW"}
    volume = disk | {"disk": {"persistence": {"id": "v", "principal": "admin"}, "volume": mount}}
    assert (await client.operate("RESERVE_RESOURCES", where | {"resources": [disk]})).status == 202
    assert (await client.operate("CREATE_VOLUMES", where | {"volumes": [volume]})).status == 202
    new_format = {"reservations": [{"type": "DYNAMIC", "role": "eng", "principal": "admin"}]}
    assert volume | new_format in (await described())["total_resources"]

    too_much = where | {"resources": [disk | {"scalar": {"value": 5000}}]}
    assert (await client.operate("RESERVE_RESOURCES", too_much)).status == 409
    assert (await client.operate("DESTROY_VOLUMES", where | {"volumes": [volume]})).status == 202

    async def unreserved():
        answer = await client.operate("UNRESERVE_RESOURCES", where | {"resources": [disk]})
        return answer.status == 202

    await eventually(unreserved)
    drain = where | {"max_grace_period": {"seconds": 3}}
    assert (await client.operate("DRAIN_AGENT", drain)).status == 200
    assert (await described())["drain_info"] == {
        "state": "DRAINED",
        "config": {"max_grace_period": {"nanoseconds": 3 * 10**9}, "mark_gone": False},
    }


async def test_refusals_get_the_status_that_mesos_gives(client):
    change = {"weight_infos": [{"role": "eng", "weight": 2}]}
    for status, kind, body, options in [
        (400, "TEARDOWN", {"framework_id": NOBODY}, {}),
        (400, "DRAIN_AGENT", {"agent_id": NOBODY}, {}),
        (404, "MARK_AGENT_GONE", {"agent_id": NOBODY}, {}),
        (400, "UPDATE_WEIGHTS", None, {}),
        (403, "UPDATE_WEIGHTS", change, {"principal": "ads-team"}),
        (406, "UPDATE_WEIGHTS", change, {"headers": {"Accept": "text/html"}}),
        (501, "GET_FLAGS", None, {}),
    ]:
        answer = await client.operate(kind, body, **options)
        assert (answer.status, answer.text.count("\n")) == (status, 1), kind
    assert await client.ask("GET_WEIGHTS") == {}


async def test_the_event_stream_starts_with_the_state_and_follows_it(client, agent):
    events = await client.watch()
    assert len((await events.next("SUBSCRIBED"))["get_state"]["get_agents"]["agents"]) == 1
    framework = await client.subscribe()
    await framework.launch("t", "true")
    await framework.status("t")
    assert (await client.operate("TEARDOWN", {"framework_id": framework.id})).status == 200

    assert (await events.next("FRAMEWORK_ADDED"))["framework"]["connected"]
    assert (await events.next("TASK_ADDED"))["task"]["task_id"] == {"value": "t"}
    await events.next("TASK_UPDATED", lambda body: body["state"] == "TASK_FINISHED")
    assert (await events.next("FRAMEWORK_REMOVED"))["framework_info"]["id"] == framework.id
    assert "Framework has been removed" in (await framework.next("ERROR"))["message"]


async def test_no_field_or_value_of_ours_is_in_the_answer_to_a_call_of_mesos(client, agent):
    framework = await client.subscribe(capabilities=capabilities("EXTERNAL_RESOURCES"))
    await framework.launch("t", "true")
    await framework.status("t")

    def numbers(message):
        for field, value in message.ListFields():
            yield field.number
            if field.enum_type:
                yield value
            elif field.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    yield from numbers(part)

    for kind in ("GET_STATE", "GET_MASTER"):
        answer = await client.operate(kind, headers={"Accept": "application/x-protobuf"})
        assert max(numbers(master_pb2.Response.FromString(answer.body))) < 1000


async def test_our_own_calls_are_answered_in_full(client):
    answer = await client.request(
        "POST", "/api/v1", json=call("GET_PRINCIPAL"), principal="ads-team"
    )
    assert answer.json["get_principal"] == {"name": "ads-team", "roles": ["eng"], "operator": False}
