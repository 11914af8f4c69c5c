"""Ways to run a task, as in Nomad. `interface.py` says what a driver is; `choice.py` picks one."""
