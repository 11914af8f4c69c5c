"""Frameworks' subscriptions."""
