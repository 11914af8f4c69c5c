"""The manual's commands that no test can run, each with its reason.

test_not_run.py checks each of them as far as that is possible.
"""

from tests.manual.pages import Command, commands_in

REASONS = {
    "make test": "It is the other tests. CI runs it beside these.",
    "kubectl ": "It needs a Kubernetes cluster with KubeRay.",
    "ray up ": "It installs from a package index, which the test hosts cannot reach.",
    "sacct ": "It needs a Slurm cluster with an accounting database.",
}


def is_left_out(command: Command) -> bool:
    return any(f" {start}" in f" {command.text}" for start in REASONS)


def commands_to_run(place: str) -> list[Command]:
    return [command for command in commands_in(place) if not is_left_out(command)]
