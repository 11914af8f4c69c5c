"""Jobs' output: copied off the nodes as it is written, kept beside the queue, and read back."""
