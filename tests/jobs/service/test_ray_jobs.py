"""Ray's Jobs API on a real master, agent and queue. tests/interop has it with Ray's own client."""

import asyncio
import io

import aiohttp
import pytest

from prorata_core import limits
from prorata_jobs.core import tasks
from tests.postgres import with_stores
from tests.ray_jobs_client import RayJobs, Refused, zipped


@pytest.fixture
def master_settings():
    principals = {name: {"roles": ["eng"]} for name in ("ann", "bob")}
    return {"allocation_interval": 0.05, "agent": {"kill_grace": 1}, "principals": principals}


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    """A replica runs its entrypoint at once."""
    monkeypatch.setattr(tasks, "_RAY_NODE", 'shift; exec "$@"')


@pytest.fixture
def ann(cluster):
    return RayJobs(cluster.master, "ann")


@pytest.fixture
def bob(cluster):
    return RayJobs(cluster.master, "bob")


async def spec_of(cluster, client, **fields):
    info = await client.info(await client.submit(**fields))
    return (await cluster.jobs.get(info["job_id"])).spec


def stored_archives(cluster):
    return list((cluster.state_dir / "working-dirs").iterdir())


async def test_a_submission_waits_with_its_reason_runs_and_can_be_deleted(cluster, ann):
    entrypoint = r"printf '\303'; sleep 0.3; printf '\251 \042x\042\n'; exit 3"
    await ann.submit(entrypoint, "one", metadata={"team": "ads"})
    await cluster.until("1", lambda job: job.reason_code != "queued")  # The master has a reason.
    async with ann.tail("one") as socket:
        told = await socket.receive_str()
    waiting, job = await ann.info("one"), await cluster.jobs.get("1")
    assert (waiting["status"], waiting["metadata"]) == ("PENDING", {"team": "ads"})
    assert job.reason
    assert waiting["message"].startswith(job.reason)
    assert told.startswith("prorata: job 1 is waiting: ")
    assert (job.owner, job.spec.role, job.spec.ray, job.spec.name) == ("ann", "eng", True, "one")
    with pytest.raises(Refused, match=r"409 .* has not ended"):
        await ann.call("DELETE", "/jobs/one")

    await cluster.add_agents()
    assert await ann.follow("one") == 'é "x"\n'
    assert await ann.call("GET", "/jobs/one/logs") == {"logs": 'é "x"\n'}
    ended = await ann.info("1")
    assert (ended["status"], ended["driver_exit_code"]) == ("FAILED", 3)
    assert await ann.call("POST", "/jobs/one/stop") == {"stopped": False}

    assert await ann.call("DELETE", "/jobs/one") == {"deleted": True}
    await cluster.restart_queue()
    assert await ann.ids() == []
    await ann.submit("sleep 600", "one")
    assert await ann.call("POST", "/jobs/one/stop") == {"stopped": True}
    await ann.follow("one")
    assert (await ann.info("one"))["status"] == "STOPPED"


async def test_the_size_is_the_metadatas_or_the_entrypoints_or_the_roles(cluster, ann):
    await cluster.operator.set_role("eng", job_defaults="cpus:4;mem:2048;replicas:3")

    async def size(**fields):
        spec = await spec_of(cluster, ann, **fields)
        return spec.replicas, dict(spec.resources.amounts)

    assert await size(entrypoint_num_cpus=0) == (3, {"cpus": 4, "mem": 2048})
    entrypoint = {
        "entrypoint_num_cpus": 1.5,
        "entrypoint_num_gpus": 0.5,
        "entrypoint_memory": 3 << 30,
        "entrypoint_resources": {"seats": 2},
    }
    assert await size(**entrypoint) == (3, {"cpus": 2, "gpus": 1, "mem": 3072, "seats": 2})
    metadata = {"prorata.cpus": "8", "prorata.gpus": "0", "prorata.replicas": "1"}
    assert await size(metadata=metadata, **entrypoint) == (1, {"cpus": 8, "mem": 3072, "seats": 2})


async def test_the_other_options_of_run_are_keys_too(cluster, ann):
    await ann.submit(submission_id="first")
    metadata = {
        "prorata.role": "eng/ads",
        "prorata.time-limit": "1h",
        "prorata.preemptible": "true",
        "prorata.after": "first",
        "prorata.constraint": '["a=x", "b"]',
    }
    selector = {"c": "x", "d": "!x", "e": "in(x, y)", "f": "!in(x)"}
    spec = await spec_of(cluster, ann, metadata=metadata, entrypoint_label_selector=selector)
    assert (spec.role, spec.time_limit_seconds, spec.preemptible) == ("eng/ads", 3600, True)
    assert spec.after == ["1"]
    assert spec.constraints == ["a=x", "b", "c=x", "d!=x", "e~x|y", "f!~x"]


async def test_bad_input_gets_one_line_and_changes_nothing(cluster, ann):
    cases = {
        "did you mean prorata.gpus": {"metadata": {"prorata.gpu": "1"}},
        "did you mean prorata.cpus": {"metadata": {"Prorata.CPUs": "1"}},
        "replicas should be a whole number": {"metadata": {"prorata.replicas": "two"}},
        "sales": {"metadata": {"prorata.role": "sales"}},
        "use env_vars": {"metadata": {"prorata.env": "HOME"}},
        "use working_dir": {"metadata": {"prorata.working-dir": str(cluster.directory)}},
        "run --ray --schedule": {"metadata": {"prorata.schedule": "@daily"}},
        "no job '7'": {"metadata": {"prorata.after": "7"}},
        "runtime_env.conda' is not supported": {"runtime_env": {"conda": "base"}},
        "is not fetched": {"runtime_env": {"working_dir": "local:///srv/code"}},
        "no package 'gone.zip'": {"runtime_env": {"py_modules": ["gcs://gone.zip"]}},
        "env_vars.A' is wrong": {"runtime_env": {"env_vars": {"A": 1}}},
        "env_vars.A=B": {"runtime_env": {"env_vars": {"A=B": ""}}},
        "entrypoint_num_cpus' is wrong": {"entrypoint_num_cpus": -1},
        "too much": {"entrypoint_memory": 1e300},
        "cannot be a submission id": {"submission_id": "a/b"},
        "entrypoint is empty": {"entrypoint": " "},
        "passes 128 KiB": {"entrypoint": "x" * 200_000},
    }
    for words, fields in cases.items():
        with pytest.raises(Refused, match=rf"\A40[04] .*{words}.*\n\Z"):
            await ann.submit(**fields)
    for words, name, data in [
        ("passes 30 MiB", "big.zip", zipped({"data": bytes(limits.WORKING_DIR_BYTES)})),
        ("not a zip archive", "text.zip", b"text"),
        ("cannot be a package", "code.tar.gz", zipped({})),
    ]:
        with pytest.raises(Refused, match=rf"\A400 .*{words}.*\n\Z"):
            await ann.call("PUT", f"/packages/gcs/{name}", data=io.BytesIO(data))
    with pytest.raises(Refused, match="400 the submission is wrong"):
        await ann.call("POST", "/jobs/", data=b"{")
    assert not (await cluster.jobs.list()).jobs
    assert not stored_archives(cluster)


async def test_one_id_is_given_to_one_submission(ann):
    answers = await asyncio.gather(*(ann.submit(x, "x") for x in "abc"), return_exceptions=True)
    assert sorted("already exists" in str(answer) for answer in answers) == [False, True, True]
    assert await ann.ids() == ["x"]


class TestInFiles:
    async def test_ids_and_packages_are_each_principals_own_and_outlast_a_restart(
        self, cluster, ann, bob
    ):
        code = {"working_dir": await ann.upload("code.zip", {"data": "ann's"})}
        await ann.submit("cat data", "before", runtime_env=code)
        for path in ("/packages/gcs/code.zip", "/jobs/before", "/jobs/1", "/jobs/1/logs"):
            with pytest.raises(Refused, match="404"):
                await bob.call("GET", path)
        with pytest.raises(Refused, match="404 bob has no package"):
            await bob.submit(runtime_env=code)
        await bob.upload("code.zip", {"data": "bob's"})

        await cluster.restart_queue()
        await bob.submit("cat data", "before", runtime_env=code)
        await ann.submit("cat data", "after", runtime_env=code)
        await cluster.add_agents()
        assert (await ann.ids(), await bob.ids()) == (["before", "after"], ["before"])
        assert await ann.follow("before") == await ann.follow("after") == "ann's"
        assert await bob.follow("before") == "bob's"


class TestInPostgres(TestInFiles):
    @pytest.fixture
    def queue_store(self, store_url):
        return with_stores(store_url, "jobs")


async def test_teammates_do_not_see_the_runtime_env(cluster, ann):
    await ann.submit(runtime_env={"env_vars": {"KEY": "hush"}})
    assert "hush" in str(await cluster.jobs.get("1"))
    assert "hush" not in str(await (await cluster.client_of("bob")).get("1"))


async def test_a_rebuilt_wheel_is_uploaded_again_and_replaces_the_last(cluster, ann):
    await ann.upload("lib-1-py3-none-any.whl", {"lib.py": "old"})
    with pytest.raises(Refused, match="404"):
        await ann.call("GET", "/packages/gcs/lib-1-py3-none-any.whl")
    await ann.upload("lib-1-py3-none-any.whl", {"lib.py": "new"})
    assert [path.read_bytes() for path in stored_archives(cluster)] == [zipped({"lib.py": "new"})]


async def test_a_flood_of_uploads_pushes_out_only_its_own(cluster, ann, bob, monkeypatch):
    monkeypatch.setattr(limits, "RAY_PACKAGES_BYTES", 4 * (64 << 10))
    await bob.upload("code.zip", {"data": "bob's"})
    await ann.submit(
        "cat data", "x", runtime_env={"working_dir": await ann.upload("a.zip", {"data": "a"})}
    )
    for number in range(8):
        await ann.upload(f"{number}.zip", {"data": str(number)})
    await cluster.restart_queue()
    await bob.call("GET", "/packages/gcs/code.zip")
    with pytest.raises(Refused, match="404"):
        await ann.call("GET", "/packages/gcs/a.zip")
    assert len(stored_archives(cluster)) == 4 + 1
    await cluster.add_agents()
    assert await ann.follow("x") == "a"


@pytest.mark.parametrize("cause", ["a revoked token", "a restart"])
async def test_a_log_that_is_cut_off_does_not_look_like_the_jobs_end(cluster, ann, cause):
    await ann.submit(submission_id="x")
    async with ann.tail("x") as socket:
        if cause == "a restart":
            await cluster.restart_queue()
        else:
            await cluster.operator.rotate_token("ann")
        async for _ in socket:
            pass
    assert socket.close_code == aiohttp.WSCloseCode.ABNORMAL_CLOSURE


async def test_a_long_list_is_whole(ann, monkeypatch):
    monkeypatch.setattr("prorata_jobs.service.ray_jobs_service._JOBS_AT_A_TIME", 2)
    submitted = [await ann.submit() for _ in range(5)]
    assert await ann.ids() == submitted
