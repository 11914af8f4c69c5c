"""A backup holds the admin's token, and an ordinary agent's tasks have the user id that owns it."""

import os
import tempfile
from pathlib import Path

from prorata_agent.drivers.environment import base_environment
from prorata_agent.drivers.namespace import NamespaceDriver
from prorata_cluster.backups.format import StoreCopy
from prorata_core.errors import Conflict
from prorata_core.home import Home
from prorata_core.settings import Settings
from prorata_master.protocol.principals import accounts


def check_hidden(home: Home, target: Path, settings: Settings, master: StoreCopy) -> None:
    """Refuse a place where the tasks of other principals could read it."""
    has_principals = settings.principals or any(row[0] == accounts.KIND for row in master.rows)
    if not (os.geteuid() and has_principals and settings.auth == "token"):
        return
    hidden = [os.path.abspath(path) for path in (home.path, *settings.agent.hidden_paths)]
    environment = base_environment(os.environ, settings.agent.environment)
    driver = NamespaceDriver(settings.agent, environment, hidden)
    with tempfile.NamedTemporaryFile(dir=target.parent) as alike:
        if driver.would_show(alike.name):
            raise Conflict(
                f"every principal's jobs could read {target}, and with it the admin's token; "
                f"add {target.parent.absolute()} to agent.hidden_paths and run `prorata up`"
            )
