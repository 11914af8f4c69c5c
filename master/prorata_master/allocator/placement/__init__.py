"""Whether a shape fits, and what is cut for it."""
