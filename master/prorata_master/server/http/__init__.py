"""The master's HTTP port: the Mesos API, the dashboard and monitoring."""
