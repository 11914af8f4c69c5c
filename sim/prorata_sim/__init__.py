"""The production master and agent cores under a virtual clock."""
