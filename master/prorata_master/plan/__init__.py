"""Bookings in time: admission, and the follower that makes the allocator match."""
