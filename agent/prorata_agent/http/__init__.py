"""The agent's HTTP port, on loopback only: Mesos's executor API, and sandbox files."""
