"""Launches three commands, kills the endless one, tears down, and prints each task's states."""

import json
import sys

from mesoshttp.client import MesosClient

url, greeting_file = sys.argv[1:]
COMMANDS = {"works": f"echo hello > {greeting_file}", "fails": "exit 7", "endless": "sleep 600"}

client = MesosClient([url], frameworkName="commands", max_reconnect=1)
client.set_role("eng")
client.set_failover_timeout(3600)  # so that only a teardown removes it
states = {}


def on_offers(offers):
    for offer in offers:
        if states:
            offer.decline()
            continue
        states.update({name: [] for name in COMMANDS})
        offer.accept([task(name, offer.get_offer()["agent_id"]) for name in COMMANDS])


def task(name, agent_id):
    return {
        "name": name,
        "task_id": {"value": name},
        "agent_id": agent_id,
        "resources": [
            {"name": "cpus", "type": "SCALAR", "scalar": {"value": 1}},
            {"name": "mem", "type": "SCALAR", "scalar": {"value": 64}},
        ],
        "command": {"value": COMMANDS[name]},
    }


def on_update(update):
    status = update["status"]
    name = status["task_id"]["value"]
    states[name].append(status["state"])
    if (name, status["state"]) == ("endless", "TASK_RUNNING"):
        client.get_driver().kill(status["agent_id"]["value"], name)
    if all(seen and seen[-1] not in ("TASK_STARTING", "TASK_RUNNING") for seen in states.values()):
        client.tearDown()


client.on(MesosClient.OFFERS, on_offers)
client.on(MesosClient.UPDATE, on_update)
client.register()
print(json.dumps(states))
