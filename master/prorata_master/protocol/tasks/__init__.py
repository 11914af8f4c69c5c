"""Tasks and executors, from their launch to their last acknowledged update."""
