"""Jobs that write down their own lives in /mnt, so that no test has to take the master's word."""

import itertools
from dataclasses import dataclass

from tests.hosts.network import Host, Network, until

# Each attempt has a file. It writes the time there twice a second, until it is told to exit.
_SCRIPT = """
file=/mnt/$0.$(hostname).$(date +%s%N).attempt
until [ -s /mnt/$0.exit ]; do date +%s.%N >>$file; sleep 0.5; done
echo "exit $(cat /mnt/$0.exit)" >>$file
exit $(cat /mnt/$0.exit)
"""


@dataclass(frozen=True)
class Attempt:
    host: str
    beats: list[float]
    exit_code: int | None
    """None if it is running, or was killed."""


class Witness:
    """One such job."""

    def __init__(self, network: Network, name: str) -> None:
        self.name = name
        self._shared = network.shared

    def submit(self, client: Host, *options: str, **variables: str) -> "Witness":
        """`options` are those of `prorata run`."""
        command = ["run", "--detach", *options, "--", "bash", "-c", _SCRIPT, self.name]
        self.job_id = client.prorata(*command, **variables).stdout.strip()
        return self

    def attempts(self) -> list[Attempt]:
        """In the order of their starts."""
        attempts = []
        for file in self._shared.glob(f"{self.name}.*.attempt"):
            text, _, code = file.read_text().partition("exit ")
            if beats := [float(line) for line in text.split()]:
                host = file.name.split(".")[1]
                attempts.append(Attempt(host, beats, int(code) if code else None))
        return sorted(attempts, key=lambda attempt: attempt.beats[0])

    def await_start(self) -> Attempt:
        return until(self.attempts, what=f"{self.name} has started")[-1]

    def overlaps(self) -> bool:
        attempts = self.attempts()
        return any(a.beats[-1] > b.beats[0] for a, b in itertools.pairwise(attempts))

    def assert_first_attempt_lives(self) -> None:
        before = len(self.attempts()[0].beats)
        until(lambda: len(self.attempts()[0].beats) > before, 30, f"{self.name} still runs")
        assert len(self.attempts()) == 1, f"{self.name} was started again"

    def finish(self, exit_code: int) -> None:
        """Have it exit, and wait until it has."""
        (self._shared / f"{self.name}.exit").write_text(str(exit_code))
        until(lambda: self.attempts()[-1].exit_code == exit_code, 60, f"{self.name} has ended")
