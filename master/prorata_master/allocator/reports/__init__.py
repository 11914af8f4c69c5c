"""Questions about the allocator. None of them changes it."""
