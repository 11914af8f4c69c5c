"""Five dependent jobs: one writes a file, three read it side by side, and one adds up."""

import json
import os

from toil.common import Toil
from toil.job import Job

NEEDS = {"cores": 1, "memory": "512Mi", "disk": "16Mi"}


def start(job):
    with job.fileStore.writeGlobalFileStream(encoding="utf-8") as (stream, file_id):
        stream.write("1 2 3 4")
    parts = [job.addChildJobFn(sum_of_powers, file_id, power, **NEEDS).rv() for power in (1, 2, 3)]
    return job.addFollowOnFn(gather, parts, **NEEDS).rv()


def sum_of_powers(job, file_id, power):
    with job.fileStore.readGlobalFileStream(file_id, encoding="utf-8") as stream:
        total = sum(int(word) ** power for word in stream.read().split())
    return total, os.environ["MESOS_FRAMEWORK_ID"]


def gather(parts):
    return {"sums": [total for total, _ in parts], "frameworks": list({name for _, name in parts})}


if __name__ == "__main__":
    options = Job.Runner.getDefaultArgumentParser().parse_args()
    with Toil(options) as toil:
        print(json.dumps(toil.start(Job.wrapJobFn(start, **NEEDS))))
