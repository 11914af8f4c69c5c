"""Killing parts of a real cluster under load, and checking what is left of its promises."""
