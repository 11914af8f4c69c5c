"""The process that all of a node's tasks descend from, and that outlives any one agent.

It decides nothing. It starts and signals what it is told to, holds each tree to its limits, saves
its output, and keeps its outcome until the agent has stored it. It imports little, to start fast
and stay small.
"""
