"""The shells round the pure master: its event loop, gRPC, HTTP and Ray actor."""
