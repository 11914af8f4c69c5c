"""A job that writes down each of its attempts, and ends when it is told to."""

import itertools
import json

from prorata_core.ray_glue.processes import ProcessId

_SCRIPT = """
echo $$ $PPID >>{name}.starts
echo before >&2
until [ -e {name}.end ]; do sleep 0.1; done
echo after
exit 7
"""
_numbers = itertools.count()


class Witness:
    def __init__(self, cluster, *options, **variables):
        self._cluster = cluster
        name = cluster.directory / f"witness-{next(_numbers)}"
        self._starts, self._end = name.with_suffix(".starts"), name.with_suffix(".end")
        command = "--", "sh", "-c", _SCRIPT.format(name=name)
        printed = cluster.ok("run", "--detach", "--mem", "64", *options, *command, **variables)
        self.id = printed.strip()
        self._first = cluster.until(lambda: self._starts.exists() and self._starts.read_text(), 120)
        self.process, self.parent = (ProcessId.of(int(pid)) for pid in self._first.split())

    def assert_untouched(self):
        assert self._starts.read_text() == self._first
        assert self.process.alive

    def finish(self):
        """Its exit code and its output must be those of its first attempt."""
        self.assert_untouched()
        self._end.touch()
        assert self._cluster.prorata("wait", self.id).returncode == 7
        logs = self._cluster.prorata("logs", self.id)
        assert (logs.returncode, logs.stdout, logs.stderr) == (0, "after\n", "before\n")
        assert self._starts.read_text() == self._first


def rewrite(cluster, **settings):
    """Change the cluster's file. None removes a key."""
    changed = json.loads(cluster.config.read_text()) | settings
    cluster.config.write_text(json.dumps({k: v for k, v in changed.items() if v is not None}))
