"""Accepting offers, and the operations that reserve resources and make volumes."""
