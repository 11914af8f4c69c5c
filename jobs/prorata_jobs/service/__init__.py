"""The shells round the pure queue: its framework, store, logs, gRPC and Ray actor."""
