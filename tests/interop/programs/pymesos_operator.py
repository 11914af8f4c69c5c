"""Makes operator calls and prints what they give, then prints the first task that it hears of."""

import json
import queue
import sys
import threading

from pymesos import MesosOperatorMasterDriver, OperatorMaster


class Watcher(OperatorMaster):
    def taskAdded(self, task_info):
        tasks.put(task_info)


class Driver(MesosOperatorMasterDriver):
    def on_subscribed(self, info):
        subscribed.set()


def scalar(name, value, **fields):
    return {"name": name, "type": "SCALAR", "scalar": {"value": value}, **fields}


tasks = queue.Queue()
subscribed = threading.Event()
operator = Driver(sys.argv[1], Watcher())
operator.start()
assert subscribed.wait(60)

agent_id = operator.getAgents()["get_agents"]["agents"][0]["agent_info"]["id"]["value"]
disk = scalar("disk", 64, role="eng", reservation={"principal": "admin"})
mount = {"container_path": "data", "mode": "RW"}
operator.updateWeights([{"role": "eng", "weight": 3}])
operator.setQuota({"role": "eng", "guarantee": [scalar("cpus", 1)]})
operator.reserveResources(agent_id, [disk])
operator.createVolumes(agent_id, [disk | {"disk": {"persistence": {"id": "v"}, "volume": mount}}])

answers = {}
for answer in (
    operator.getHealth(),
    operator.getVersion(),
    operator.getMaster(),
    operator.getMetrics(10**9),
    operator.getState(),
    operator.getRoles(),
    operator.getWeights(),
    operator.getQuota(),
):
    answers[answer["type"]] = answer[answer["type"].lower()]
print(json.dumps(answers), flush=True)
print(json.dumps(tasks.get(timeout=60)), flush=True)
operator.stop()
operator.join()
