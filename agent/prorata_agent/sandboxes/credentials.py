"""How a task finds the master, and proves that it acts for its owner."""

import os
from contextlib import suppress

from prorata_agent.sandboxes.layout import Sandbox, make_directory
from prorata_core.endpoint import Endpoint


def provide_credentials(sandbox: Sandbox, master: Endpoint, token: str) -> dict[str, str]:
    """Returns the variables to set. The token is in a file, since tasks print their environment."""
    variables = {"PRORATA_MASTER": master.address}
    files = (
        ("PRORATA_TOKEN_FILE", "token", token.encode()),
        ("PRORATA_CA_FILE", "ca.pem", master.ca),
    )
    for variable, name, content in files:
        if content:
            with suppress(FileExistsError):
                make_directory(sandbox.private)
            variables[variable] = path = f"{sandbox.private}/{name}"
            _create(path, content)
    return variables


def _create(path: str, content: bytes) -> None:
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        while content:
            content = content[os.write(file, content) :]
    finally:
        os.close(file)
