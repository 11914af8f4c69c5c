"""What the agent decides. Events and the time go in, effects come out; nothing here does I/O."""

from prorata_agent.core.agent import Agent
from prorata_agent.core.state import AgentConfig

__all__ = ["Agent", "AgentConfig"]
