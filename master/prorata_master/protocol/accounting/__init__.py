"""The ledger of attempts: keeping it, reading it, and letting past use lower a weight."""
