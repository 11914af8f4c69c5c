"""Every method, call type and route, called by somebody who has no right to it.

They are found by reflection, so a new one fails here until its rule has been stated below.
"""

import asyncio
import contextlib
import time
from datetime import timedelta
from typing import NamedTuple

import aiohttp
import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.json_format import ParseDict
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from prorata_agent.http.executor_api import ExecutorApi
from prorata_agent.http.operator_api import OperatorApi
from prorata_core import rpc
from prorata_core.access import ADMIN
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Denied, NotFound, Unauthenticated, Unsupported
from prorata_core.queue_link import vouch_for
from prorata_core.wire import bookings_pb2, master_pb2, scheduler_pb2
from prorata_core.wire.common_pb2 import TASK_RUNNING
from prorata_master.server.http.app import application
from prorata_master.server.http.site import Site
from prorata_sdk import Operator
from prorata_sdk.bookings import Bookings, define, stage
from prorata_sdk.jobs import State
from tests import mesos_client
from tests.jobs.conftest import Cluster
from tests.ray_jobs_client import RayJobs

SECRET = "ann-s-secret"
"""It is in all that Ann has made, and must be in no answer to anybody else."""

ANSWERED = None
PUBLIC = "public"

# `$` stands before the ids of what Ann owns.
JOB = {"value": "$job"}
FRAMEWORK = {"framework_id": {"value": "$framework"}}
AGENT = {"agent_id": {"value": "$agent"}}
SANDBOX = FRAMEWORK | AGENT | {"task_id": {"value": "t"}}
DISK = {"name": "disk", "type": "SCALAR", "scalar": {"value": 1}}
SMALL = [{"name": "cpus", "type": "SCALAR", "scalar": {"value": 0.1}}]
SPEC = {"command": ["true"], "role": "a"}
EVE = {"name": "eve", "operator": True}
DIGEST = "0" * 64

# What each is asked, and how it answers a principal of another team.
QUEUE = {
    "Submit": ({"spec": SPEC}, Denied),
    "SubmitAll": ({"steps": [{"spec": SPEC}]}, Denied),
    "DryRun": ({"steps": [{"spec": SPEC}]}, Denied),
    "Rerun": ({"job_id": "$job"}, NotFound),
    "Control": ({"action": "KILL", "selector": {"job_ids": ["$job"]}}, NotFound),
    "Get": (JOB, NotFound),
    "List": ({"owner": "ann"}, ANSWERED),
    "Kill": (JOB, NotFound),
    "Watch": (JOB, NotFound),
    "Logs": ({"job_id": "$job"}, NotFound),
    "Audit": ({}, Denied),
}
REPLICAS = {
    "Locate": ({"job": "$job"}, NotFound),
    "FindService": ({"job": "$job"}, NotFound),
    "Attend": (JOB, NotFound),
    "Keep": ({"task_id": "t", "last": True}, Denied),
    "ReadKept": ({"job_id": "$job"}, NotFound),
}
RELAYED = {f"prorata.v1.jobs.Jobs/{name}": rule for name, rule in QUEUE.items()} | {
    f"prorata.v1.replicas.Replicas/{name}": rule for name, rule in REPLICAS.items()
}
METHODS = RELAYED | {
    "prorata.v1.tunnels.Tunnels/Open": (
        {"target": {"job": "$job"}, "request": {"path": "."}},
        NotFound,
    ),
    "prorata.v1.tunnels.Tunnels/Answer": ({"ticket": "t"}, Denied),
    "prorata.v1.master.Operator/Execute": ({"type": "GET_STATE"}, ANSWERED),
    "prorata.v1.master.Operator/Subscribe": ({"type": "SUBSCRIBE"}, ANSWERED),
    "prorata.v1.scheduler.Scheduler/Connect": (
        {"calls": [{"type": "TEARDOWN"} | FRAMEWORK]},
        Denied,
    ),
    "prorata.v1.agent_link.AgentLink/Connect": ({"reports": [{"register": {}}]}, Denied),
}
PUBLIC_SERVICES = {"grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"}

QUERIES = """GET_HEALTH GET_VERSION GET_METRICS GET_STATE GET_AGENTS GET_FRAMEWORKS GET_EXECUTORS
    GET_TASKS GET_ROLES GET_WEIGHTS GET_MASTER GET_QUOTA GET_OPERATIONS GET_ROLE_TREE GET_PRINCIPAL
    GET_PROVIDERS GET_VOLUMES GET_DEMAND GET_USAGE"""
NOT_SUPPORTED = """GET_FLAGS GET_LOGGING_LEVEL SET_LOGGING_LEVEL GET_MAINTENANCE_STATUS
    GET_MAINTENANCE_SCHEDULE UPDATE_MAINTENANCE_SCHEDULE START_MAINTENANCE STOP_MAINTENANCE"""
OPERATOR_CALLS = {
    **dict.fromkeys(QUERIES.split(), (None, ANSWERED)),
    **dict.fromkeys(NOT_SUPPORTED.split(), (None, Unsupported)),
    "EXPLAIN": ({"role": "a"}, Denied),
    "LIST_FILES": ({"path": ".", "sandbox": SANDBOX}, Denied),
    "READ_FILE": ({"path": "stdout", "offset": 0, "sandbox": SANDBOX}, Denied),
    "MEASURE_TASKS": (FRAMEWORK | {"task_ids": ["t"]}, Denied),
    "TEARDOWN": (FRAMEWORK, Denied),
    "UPDATE_ROLES": ({"roles": [{"role": "a/x", "weight": 9}]}, Denied),
    "UPDATE_WEIGHTS": ({"weight_infos": [{"role": "b", "weight": 9}]}, Denied),
    "UPDATE_QUOTA": ({"quota_configs": [{"role": "a"}]}, Denied),
    "SET_QUOTA": ({"quota_request": {"role": "b", "guarantee": [DISK]}}, Denied),
    "REMOVE_QUOTA": ({"role": "a"}, Denied),
    "RESERVE_RESOURCES": (AGENT, Denied),
    "UNRESERVE_RESOURCES": (AGENT, Denied),
    "CREATE_VOLUMES": (AGENT, Denied),
    "DESTROY_VOLUMES": (AGENT, Denied),
    "GROW_VOLUME": ({"volume": DISK, "addition": DISK}, Denied),
    "SHRINK_VOLUME": ({"volume": DISK, "subtract": {"value": 1}}, Denied),
    "CREATE_NAMED_VOLUME": ({"id": "v", "role": "a", "size": 1}, Denied),
    "DESTROY_NAMED_VOLUME": ({"id": "data"}, NotFound),
    "MARK_AGENT_GONE": (AGENT, Denied),
    "DRAIN_AGENT": (AGENT, Denied),
    "DEACTIVATE_AGENT": (AGENT, Denied),
    "REACTIVATE_AGENT": (AGENT, Denied),
    "RETIRE_AGENT": (AGENT, Denied),
    "GET_PRINCIPALS": (None, Denied),
    "ADD_PRINCIPAL": ({"entry": {"principal": {"name": "x"}, "token_sha256": DIGEST}}, Denied),
    "UPDATE_PRINCIPAL": (EVE, Denied),
    "ROTATE_TOKEN": ({"name": "ann", "token_sha256": DIGEST}, Denied),
    "REMOVE_PRINCIPAL": ({"name": "ann"}, Denied),
    "APPLY_PRINCIPALS": ({"entries": [{"principal": EVE, "token_sha256": DIGEST}]}, Denied),
    "GET_AUDIT": ({}, Denied),
}
STAGE = {"shape": {"amounts": {"cpus": 0.5}}, "count": 1, "gang": 1, "duration_seconds": 60}
BOOKINGS_CALLS = {
    "CREATE": ({"definition": {"name": "x", "role": "a", "stages": [STAGE]}}, Denied),
    "UPDATE": ({"definition": {"name": "night", "role": "a", "stages": [STAGE]}}, Denied),
    "CANCEL": ({"name": "night"}, Denied),
    "GET": ({"name": "night"}, Denied),
    "LIST": ({}, ANSWERED),
}

REFUSED_ROUTES = """/state-summary /weights /quota /teardown /reserve /unreserve /create-volumes
    /destroy-volumes /maintenance/schedule /maintenance/status /machine/down /machine/up /flags"""
VIEWS = """/state /slaves /frameworks /tasks /roles /metrics /metrics/snapshot /dashboard/api/status
    /dashboard/api/agents /dashboard/api/tasks /dashboard/api/jobs"""
DASHBOARD_LISTS = """summary roles providers volumes frameworks bookings booked-days use usage
    node-map"""
OPEN_ROUTES = """/ /health /master/health /version /redirect /dashboard/static/{name}
    /dashboard/api/sign-in"""
# The status for a principal of another team. All but the public ones are 401 to a stranger.
ROUTES = {
    **dict.fromkeys(OPEN_ROUTES.split(), PUBLIC),
    **dict.fromkeys(REFUSED_ROUTES.split(), 501),
    **dict.fromkeys(VIEWS.split(), 200),
    "/dashboard/api/sign-out": 200,
    "/dashboard/api/control": 404,
    "/dashboard/api/rerun": 404,
    "/dashboard/api/operate": 403,
    # A person may sign in, and a task may not.
    "/dashboard/api/codes": (200, 403),
    "/dashboard/api/sign-in-with-token": (200, 403),
    "/api/v1": 403,
    "/api/v1/scheduler": 403,
    **{f"/dashboard/api/{name}": 200 for name in DASHBOARD_LISTS.split()},
    **{f"/dashboard/api/{name}": 404 for name in ("job", "output", "download", "booking")},
    "/api/version": 200,
    "/api/jobs/": {"GET": 200, "HEAD": 200, "POST": 400},
    "/api/packages/gcs/{name}": {"GET": 404, "HEAD": 404, "PUT": 400},
    **{f"/api/jobs/{{name}}{rest}": 404 for rest in ("", "/stop", "/logs", "/logs/tail")},
}
ANNS_UPLOAD = "ann.zip"
"""It is also the id of her submission to Ray's Jobs API."""
AGENT_ROUTES = {
    **dict.fromkeys(["/health", "/version"], PUBLIC),
    **dict.fromkeys(["/api/v1", "/files/read", "/files/browse", "/files/download"], 403),
}
# These go by the calling process, and not by a token. tests/agent/test_executors.py has them.
EXECUTOR_ROUTES = {"/api/v1/executor", "/state"}


@pytest.fixture
def master_settings():
    return {"principals": {"ann": {"roles": ["a"]}, "eve": {"roles": ["b"], "lead": True}}}


class Scene(NamedTuple):
    cluster: Cluster
    http: mesos_client.Client
    framework: mesos_client.Framework
    ids: dict[str, str]
    outsiders: list[str]
    """Tokens that work, and give no right to what is Ann's."""
    strangers: list[str]

    def fill(self, body):
        if isinstance(body, dict):
            return {key: self.fill(value) for key, value in body.items()}
        if isinstance(body, list):
            return list(map(self.fill, body))
        return self.ids.get(body, body)

    async def call(self, method, body, token, address=None, metadata=None):
        """The class of the refusal, or ANSWERED. Of a stream, it reads the first message."""
        found = descriptor_pool.Default().FindMethodByName(method.replace("/", "."))
        request = ParseDict(self.fill(body), message_factory.GetMessageClass(found.input_type)())
        endpoint = Endpoint(address or self.cluster.master.address, token)
        async with rpc.open_channel(endpoint) as channel:
            # Sent as a stream, a request that crosses its refusal would hide the status.
            call = channel.unary_stream(f"/{method}")(
                request.SerializeToString(), metadata=metadata or endpoint.metadata
            )
            try:
                said, outcome = await asyncio.wait_for(call.read(), 60), ANSWERED
            except grpc.aio.AioRpcError as failure:
                said, outcome = failure.details().encode(), type(rpc.error_from(failure))
        assert SECRET.encode() not in said, method
        return outcome

    async def check(self, method, body, expected):
        for token in self.outsiders:
            assert await self.call(method, body, token) is expected, (method, body)
        for token in self.strangers:
            assert await self.call(method, body, token) is Unauthenticated, (method, body)

    async def fetch(self, method, url, token, **options):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        headers["Mesos-Stream-Id"] = self.framework.response.headers["Mesos-Stream-Id"]
        async with aiohttp.request(
            method, url, headers=headers, allow_redirects=False, **options
        ) as response:
            assert SECRET.encode() not in await response.read(), url
            return response.status

    async def check_route(self, method, url, expected, **options):
        statuses = expected if isinstance(expected, tuple) else [expected] * len(self.outsiders)
        for token, status in (
            () if expected is PUBLIC else zip(self.outsiders, statuses, strict=True)
        ):
            assert await self.fetch(method, url, token, **options) == status, (url, options)
        for token in self.strangers:
            status = await self.fetch(method, url, token, **options)
            assert (status == 401) == (expected is not PUBLIC), (url, status)


async def token_of_a_task(cluster, owner):
    client = await cluster.client_of(owner)
    script = 'cat "$PRORATA_TOKEN_FILE"; exec sleep 600'
    job = await client.submit(["sh", "-c", script], "cpus:0.1;mem:64")
    async with contextlib.aclosing(client.logs(job.id, follow=True)) as chunks:
        return job.id, (await anext(chunks)).data.decode()


async def furnish(cluster, http):
    """Give Ann a job, a framework with a task, a volume and a booking."""
    await cluster.operator.set_role("a", guarantee="cpus:1", bookable=True)
    ann = await cluster.client_of("ann")
    command = ["sh", "-c", f"echo {SECRET}; exec sleep 600"]
    job = await ann.submit(command, "cpus:0.1;mem:64", name=SECRET, env={"KEY": SECRET})
    async with Operator(cluster.master.endpoint_of("ann")) as operator:
        await operator.create_volume("data", "a", 1)
        half = stage("cpus:0.5", timedelta(hours=1))
        await Bookings(operator).create(define("night", half, role="a"))
    await cluster.until(job.id, lambda job: job.state == State.RUNNING)
    rays = RayJobs(cluster.master, "ann")
    await rays.upload(ANNS_UPLOAD, {"notes": SECRET})
    await rays.submit(f"echo {SECRET}", ANNS_UPLOAD, entrypoint_label_selector={"zone": "none"})
    framework = await http.subscribe("ann", name=SECRET, role="a")
    offer = await framework.offer()
    task = mesos_client.task(offer, "t", f"echo {SECRET}; exec sleep 600", resources=SMALL)
    await framework.accept(offer, mesos_client.launch(task | {"name": SECRET}))
    await framework.running("t")
    ids = {
        "$job": job.id,
        "$framework": framework.id["value"],
        "$agent": offer["agent_id"]["value"],
    }
    return framework, ids


@pytest.fixture
async def scene(master, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        cluster = Cluster(master, tmp_path, stack)
        await cluster.start()
        await cluster.add_agents()
        _, eves_task = await token_of_a_task(cluster, "eve")
        ended, ended_task = await token_of_a_task(cluster, "ann")
        await cluster.jobs.kill(ended)
        await cluster.jobs.wait(ended)
        removed = await cluster.operator.add_principal("gone", operator=True)
        await cluster.operator.remove_principal("gone")
        http = await stack.enter_async_context(mesos_client.Client(master))
        framework, ids = await furnish(cluster, http)
        outsiders = [master.token("eve"), eves_task]
        strangers = ["", "wrong", removed, ended_task, eves_task.replace("/0/", "/1/")]
        changes = await cluster.operator.audit()

        yield Scene(cluster, http, framework, ids, outsiders, strangers)

        assert await cluster.operator.audit() == changes
        assert (await cluster.jobs.get(ids["$job"])).state == State.RUNNING
        [task] = (await cluster.operator.tasks(ids["$framework"])).tasks
        assert (task.name, task.state) == (SECRET, TASK_RUNNING)


def types_of(call):
    return set(call.Type.keys()) - {"UNKNOWN"}


async def served_services(address):
    async with rpc.open_channel(Endpoint(address)) as channel:
        asked = iter([reflection_pb2.ServerReflectionRequest(list_services="")])
        answer = (
            await reflection_pb2_grpc.ServerReflectionStub(channel)
            .ServerReflectionInfo(asked)
            .read()
        )
    return {service.name for service in answer.list_services_response.service}


async def test_every_grpc_method(scene):
    services = await served_services(scene.cluster.master.address) - PUBLIC_SERVICES
    pool = descriptor_pool.Default()
    served = {f"{s}/{m.name}" for s in services for m in pool.FindServiceByName(s).methods}
    assert served == METHODS.keys()
    for method, rule in METHODS.items():
        await scene.check(method, *rule)

    # The queue's own port serves nobody, even one who says that the master has sent them.
    queue, admin = (
        scene.cluster.master.engine.core.jobs_address(),
        scene.cluster.master.token("admin"),
    )
    for method, (body, _) in RELAYED.items():
        assert await scene.call(method, body, admin, queue) is Unauthenticated
        assert await scene.call(method, body, "", queue, vouch_for(ADMIN, "")) is Unauthenticated


async def test_every_call_type(scene):
    execute = "prorata.v1.master.Operator/Execute"
    assert types_of(master_pb2.Call) == {*OPERATOR_CALLS, "SUBSCRIBE", "BOOKINGS"}
    for kind, (body, expected) in OPERATOR_CALLS.items():
        call = {"type": kind} | ({} if body is None else {kind.lower(): body})
        await scene.check(execute, call, expected)
    assert types_of(bookings_pb2.Call) == BOOKINGS_CALLS.keys()
    for kind, (body, expected) in BOOKINGS_CALLS.items():
        await scene.check(
            execute, {"type": "BOOKINGS", "bookings": {"type": kind} | body}, expected
        )

    # A framework's calls all have one rule: they are for its owner, even with its stream's id.
    info = {"user": "", "name": "f", "id": FRAMEWORK["framework_id"]}
    for kind in types_of(scheduler_pb2.Call):
        call = {"type": kind} | FRAMEWORK
        if kind == "SUBSCRIBE":
            call["subscribe"] = {"framework_info": info}
        else:
            url = scene.http.url + mesos_client.SCHEDULER
            await scene.check_route("POST", url, 403, json=scene.fill(call))
        await scene.check("prorata.v1.scheduler.Scheduler/Connect", {"calls": [call]}, Denied)


async def test_every_http_route(scene):
    master = scene.cluster.master
    routes = application(Site(master.engine, None, "127.0.0.1")).router.routes()
    served = {(route.method, route.resource.canonical) for route in routes}
    teardown = scene.fill({"type": "TEARDOWN", "teardown": FRAMEWORK} | FRAMEWORK)
    job, now = scene.ids["$job"], int(time.time())
    bodies = {
        "/dashboard/api/control": {"action": "KILL", "selector": {"job_ids": [job]}},
        "/dashboard/api/rerun": {"job_id": job},
        "/dashboard/api/operate": {
            "type": "BOOKINGS",
            "bookings": {"type": "CANCEL", "name": "night"},
        },
    }
    parameters, walked = {"id": job, "by": "role", "edges": f"{now - 9000},{now + 9000}"}, set()
    for method, path in sorted(served):
        name = path.removesuffix("/{below}")
        name = name if name in ROUTES else name.removeprefix("/master")
        walked.add(name)
        assert name in ROUTES, f"state who may call {path}"
        given = ANNS_UPLOAD if path.startswith("/api/") else "main.js"
        url = scene.http.url + path.format(below="x", name=given)
        body = bodies.get(path, teardown)
        options = {"json": body} if method == "POST" else {"params": parameters}
        expected = ROUTES[name][method] if isinstance(ROUTES[name], dict) else ROUTES[name]
        await scene.check_route(method.replace("*", "GET"), url, expected, **options)
    assert walked == ROUTES.keys()

    assert {route.path for route in ExecutorApi(None, None, None).routes()} == EXECUTOR_ROUTES
    routes = OperatorApi(None, None, None).routes()
    assert {route.path for route in routes} == AGENT_ROUTES.keys()
    file = f"/frameworks/{scene.ids['$framework']}/executors/t/runs/latest/stdout"
    read = {"type": "READ_FILE", "read_file": {"path": file, "offset": 0}}
    for route in routes:
        url = f"http://127.0.0.1:{scene.cluster.agents[0].info.port}{route.path}"
        options = {"json": read} if route.method == "POST" else {"params": {"path": file}}
        await scene.check_route(
            route.method.replace("*", "GET"), url, AGENT_ROUTES[route.path], **options
        )
