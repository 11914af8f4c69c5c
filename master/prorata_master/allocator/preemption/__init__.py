"""Taking back what was lent or offered."""
