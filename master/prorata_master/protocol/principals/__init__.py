"""Who may call: the principals that operators have added, and their tokens."""
