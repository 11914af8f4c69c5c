"""A framework as a Ray actor, on the shared cluster."""

import os
import signal
import subprocess
import sys

import pytest

from prorata_core.errors import Conflict, NotFound, Unavailable
from prorata_sdk import FrameworkActor, run_as_actor
from prorata_sdk.testing import Service

# It never calls ray.init, and its class exists nowhere but in the script.
SCRIPT = """
import os
from prorata_sdk import run_as_actor
from prorata_sdk.testing import Service

class Web(Service):
    def task_ids(self):
        return sorted(self.driver.tasks)

    def pid(self):
        return os.getpid()

web = Web("sleep 600", 2, shape="cpus:0.1;mem:32")
print(run_as_actor(web, name="web", detached=True, restartable=True).ready())
"""


def test_a_detached_actor_outlives_its_script_and_takes_over_its_tasks_when_killed(cluster):
    script = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=cluster.environment, capture_output=True, text=True
    )
    assert script.returncode == 0, script.stderr
    with cluster.ray():
        actor = FrameworkActor.named("web")
        try:
            cluster.until(lambda: actor.call("running") == 2)
            task_ids = actor.call("task_ids")
            with pytest.raises(Conflict, match="named 'web' is running"):
                run_as_actor(Service("true"), cluster.endpoint(), name="web")
            with pytest.raises(AttributeError, match="misspelt"):
                actor.call("misspelt")

            first_pid = actor.call("pid")
            os.kill(first_pid, signal.SIGKILL)
            cluster.until(lambda: actor.call("pid") != first_pid)
            cluster.until(lambda: actor.call("running") == 2)
            assert (actor.ready(), actor.call("task_ids")) == (script.stdout.strip(), task_ids)
        finally:
            actor.teardown()
        with pytest.raises((NotFound, Unavailable)):
            cluster.until(lambda: FrameworkActor.named("web").call("running") is None)
