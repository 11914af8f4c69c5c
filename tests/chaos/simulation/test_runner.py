"""The runner is under the seeded faults too: a bug that is planted in it breaks a promise."""

import pytest

from prorata_core.runtime import Runner
from tests.chaos.simulation.checker import Violation
from tests.chaos.simulation.storm import Storm


def sends_before_it_commits(patch):
    begin_commit = Runner._begin_commit

    def begin_and_release(self):
        needed = begin_commit(self)
        self._release()
        return needed

    patch(Runner, "_begin_commit", begin_and_release)


def forgets_the_writes_that_failed(patch):
    end_commit = Runner._end_commit

    def end_and_forget(self, failure):
        self._writing = {}
        end_commit(self, failure)

    patch(Runner, "_end_commit", end_and_forget)


@pytest.mark.parametrize("plant", [sends_before_it_commits, forgets_the_writes_that_failed])
def test_the_checker_catches_a_bug_in_the_runner(monkeypatch, plant):
    plant(monkeypatch.setattr)
    with pytest.raises(Violation):
        list(map(Storm.simulate, range(200)))
