"""What the master knows, and the events and effects at its boundary."""
