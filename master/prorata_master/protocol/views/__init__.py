"""The master's state as operators read it. Nothing here changes it."""
