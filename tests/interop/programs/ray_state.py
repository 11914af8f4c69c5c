"""Asks Ray's state API from the driver and from a worker, and then without the token."""

import json
import sys
import urllib.error
import urllib.request

import ray
from ray.dashboard.utils import get_address_for_submission_client
from ray.util.state import list_actors, list_jobs


@ray.remote
class Witness:
    def report(self):
        return [actor.class_name for actor in list_actors()], sys.prefix


ray.init()
witness = Witness.remote()
from_worker, prefix = ray.get(witness.report.remote())
try:
    url = f"{get_address_for_submission_client(None)}/api/v0/actors"
    without_token = urllib.request.urlopen(url).status
except urllib.error.HTTPError as error:
    without_token = error.code
report = {
    "from_driver": [actor.class_name for actor in list_actors()],
    "from_worker": from_worker,
    "jobs": len(list_jobs()),
    "without_token": without_token,
    "prefix": prefix,
}
print(json.dumps(report))
