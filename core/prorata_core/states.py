"""What task and operation states mean."""

from prorata_core.wire import common_pb2 as pb

TERMINAL_TASK_STATES = frozenset(
    {
        pb.TASK_FINISHED,
        pb.TASK_FAILED,
        pb.TASK_KILLED,
        pb.TASK_ERROR,
        pb.TASK_LOST,
        pb.TASK_DROPPED,
        pb.TASK_GONE,
        pb.TASK_GONE_BY_OPERATOR,
    }
)

PARTITION_AWARE_STATES = frozenset(
    {pb.TASK_DROPPED, pb.TASK_UNREACHABLE, pb.TASK_GONE, pb.TASK_GONE_BY_OPERATOR, pb.TASK_UNKNOWN}
)
"""The states that other frameworks know only as TASK_LOST."""

OVER_LIMIT_REASONS = frozenset(
    {
        pb.TaskStatus.REASON_CONTAINER_LIMITATION_MEMORY,
        pb.TaskStatus.REASON_CONTAINER_LIMITATION_DISK,
        pb.TaskStatus.REASON_MAX_COMPLETION_TIME_REACHED,
    }
)
"""A task that passed a limit of its own says nothing against its agent."""

TERMINAL_OPERATION_STATES = frozenset(
    {
        pb.OPERATION_FINISHED,
        pb.OPERATION_FAILED,
        pb.OPERATION_ERROR,
        pb.OPERATION_DROPPED,
        pb.OPERATION_GONE_BY_OPERATOR,
    }
)

EXTERNAL_POOL_PREFIX = "provider:"
"""Starts what an external provider's offers have in place of an agent id."""
