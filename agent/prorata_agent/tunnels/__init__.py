"""The agent's end of `prorata exec`, `forward` and `cp`. It listens on no port for them."""
