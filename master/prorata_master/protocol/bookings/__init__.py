"""Rights, storage and news round the pure plan."""
