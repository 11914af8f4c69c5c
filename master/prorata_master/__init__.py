"""The master: allocator, plan and protocol state, and the shells that serve them."""
