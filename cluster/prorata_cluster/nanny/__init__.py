"""The nanny: one small process on each machine, which outlives Ray and keeps commands running.

It starts the machine's raylet again, and runs the agent while Ray cannot host it.
"""

from prorata_cluster.nanny.commands import Command, Nanny

__all__ = ["Command", "Nanny"]
