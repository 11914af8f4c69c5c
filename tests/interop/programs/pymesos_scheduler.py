"""Runs one task under pymesos_executor.py and talks to it, before and after a line on stdin."""

import json
import queue
import sys
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

from pymesos import MesosSchedulerDriver, Scheduler, decode_data, encode_data

EXECUTOR = {
    "executor_id": {"value": "shouter"},
    "command": {"value": f"{sys.executable} {Path(__file__).with_name('pymesos_executor.py')}"},
    "resources": [{"name": "mem", "type": "SCALAR", "scalar": {"value": 256}}],
}
PATIENCE_SECONDS = 90


class Talker(Scheduler):
    def __init__(self):
        self.agent_id = None
        self.registrations = []
        self.states = queue.Queue()
        self.answers = queue.Queue()

    def registered(self, driver, framework_id, master_info):
        self.registrations.append(master_info["version"])

    def reregistered(self, driver, master_info):
        self.registrations.append("again")

    def resourceOffers(self, driver, offers):
        for offer in offers:
            if self.agent_id:
                driver.declineOffer(offer["id"])
                continue
            self.agent_id = offer["agent_id"]
            task = {
                "name": "talk",
                "task_id": {"value": "talk"},
                "agent_id": self.agent_id,
                "executor": EXECUTOR,
                "resources": [{"name": "cpus", "type": "SCALAR", "scalar": {"value": 1}}],
            }
            driver.launchTasks(offer["id"], [task])

    def statusUpdate(self, driver, status):
        self.states.put(status["state"])

    def frameworkMessage(self, driver, executor_id, agent_id, message):
        self.answers.put(decode_data(message).decode())


def say(text):
    driver.sendFrameworkMessage(
        EXECUTOR["executor_id"], talker.agent_id, encode_data(text.encode())
    )


def converse(text):
    """Messages are best effort, so it repeats itself until the executor answers."""
    for _ in range(PATIENCE_SECONDS * 2):
        # pymesos raises each of these, by when it notices that the master has gone.
        with suppress(OSError, HTTPException, RuntimeError):
            say(text)
        try:
            answer = talker.answers.get(timeout=0.5)
        except queue.Empty:
            continue
        if answer.endswith(text.upper()):
            return answer
    sys.exit(f"no answer to {text}")


def await_state(wanted):
    while (state := talker.states.get(timeout=PATIENCE_SECONDS)) != wanted:
        assert state == "TASK_RUNNING", state


def report(value):
    print(json.dumps(value), flush=True)


address, principal, token = sys.argv[1:]
talker = Talker()
framework = {"user": "", "name": "talker", "role": "eng", "checkpoint": True}
driver = MesosSchedulerDriver(talker, framework, address, principal=principal, secret=token)
driver.start()
await_state("TASK_RUNNING")
report(converse("hello"))
sys.stdin.readline()
report(converse("still there?"))
say("finish")
await_state("TASK_FINISHED")
driver.stop()
driver.join()
report(talker.registrations)
