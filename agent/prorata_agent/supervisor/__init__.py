"""The process that is the parent of all of a node's tasks, and so outlives any one agent.

It decides nothing. It starts and signals what it is told to, holds each tree to its limits, and
keeps each outcome until the agent has stored it. It imports little, to start fast and stay small.
"""
