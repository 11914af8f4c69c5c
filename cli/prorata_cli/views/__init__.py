"""The master's and the queue's answers as tables and text."""
