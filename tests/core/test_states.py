import pytest

from prorata_core.errors import Invalid
from prorata_core.states import TERMINAL_TASK_STATES, Reporter, check_reported, transition
from prorata_core.wire import common_pb2 as pb


@pytest.mark.parametrize("by", Reporter)
def test_a_task_ends_once(by):
    for end in TERMINAL_TASK_STATES:
        for new in pb.TaskState.values():
            task = pb.Task(state=end)
            with pytest.raises(AssertionError):
                transition(task, new, by)
            assert task.state == end


@pytest.mark.parametrize(
    ("by", "old", "new"),
    [
        (Reporter.AGENT, pb.TASK_KILLING, pb.TASK_RUNNING),
        (Reporter.AGENT, pb.TASK_RUNNING, pb.TASK_STARTING),
        (Reporter.MASTER, pb.TASK_RUNNING, pb.TASK_FINISHED),
        (Reporter.MASTER, pb.TASK_RUNNING, pb.TASK_STAGING),
        (Reporter.MASTER, pb.TASK_STAGING, pb.TASK_UNKNOWN),
    ],
)
def test_an_impossible_move_is_named(by, old, new):
    move = f"from {pb.TaskState.Name(old)} to {pb.TaskState.Name(new)}"
    with pytest.raises(AssertionError, match=f"the {by} cannot move launch L1 {move}"):
        transition(pb.Task(state=old, launch_id="L1"), new, by)


@pytest.mark.parametrize("name", pb.TaskState.keys())
def test_what_an_executor_is_not_refused_can_follow_any_live_state(name):
    new = pb.TaskState.Value(name)
    if name in ("TASK_STAGING", "TASK_UNREACHABLE", "TASK_UNKNOWN"):
        with pytest.raises(Invalid, match=f"an executor cannot send {name}"):
            check_reported(new, Reporter.EXECUTOR)
        return
    check_reported(new, Reporter.EXECUTOR)
    for old in (pb.TASK_STAGING, pb.TASK_STARTING, pb.TASK_RUNNING, pb.TASK_KILLING):
        transition(task := pb.Task(state=old), new, Reporter.EXECUTOR)
        assert task.state == new
