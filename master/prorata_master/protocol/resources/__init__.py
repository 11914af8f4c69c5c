"""Pools, offers and roles: the protocol's side of the allocator."""
