"""What a launch finds in its private directory: its credentials, and room for a checkpoint.

Making and removing these is the largest cost that a brief task brings its agent. So one that has
left its directory as it found it passes that on, with new credentials, to a later launch.
"""

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from prorata_agent.sandboxes.layout import Sandbox, make_directory
from prorata_core.endpoint import Endpoint
from prorata_core.tar_files import CHECKPOINT

CHECKPOINT_VARIABLE = "PRORATA_CHECKPOINT_DIR"

_TOKEN, _CA = "token", "ca.pem"
_VARIABLES = {_TOKEN: "PRORATA_TOKEN_FILE", _CA: "PRORATA_CA_FILE", CHECKPOINT: CHECKPOINT_VARIABLE}
_FOR_WRITING = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK


class PrivateDirectories:
    def __init__(self, master: Endpoint) -> None:
        self._master = master
        self._spare: dict[frozenset[str], dict[str, None]] = defaultdict(dict)
        """The paths of those that can be used again, by what they hold."""

    def provide(
        self, sandbox: Sandbox, token: str, *, checkpoint: bool, on_host: bool
    ) -> dict[str, str]:
        """Returns the variables to set. The token is a file, as tasks print their environment."""
        contents = {_TOKEN: token.encode(), _CA: self._master.ca}
        files = {name: content for name, content in contents.items() if content}
        entries = frozenset([*files, *[CHECKPOINT] * checkpoint])
        if entries and not (on_host and self._reuse(self._spare[entries], sandbox, files)):
            make_directory(sandbox.private)
            _write(sandbox.private, files)
            if checkpoint:
                os.mkdir(f"{sandbox.private}/{CHECKPOINT}")
        variables = {_VARIABLES[name]: f"{sandbox.private}/{name}" for name in entries}
        return variables | {"PRORATA_MASTER": self._master.address}

    def recycle(self, sandbox: Sandbox, *, checkpoint: bool) -> None:
        """Its task ran on the host, and has ended. If it had a `checkpoint`, that is empty."""
        with suppress(OSError):
            entries = frozenset(os.listdir(sandbox.private))
            if entries in self._spare and (CHECKPOINT in entries) == checkpoint:
                self._spare[entries][sandbox.private] = None

    def discard(self, sandbox: Sandbox) -> None:
        """Call it before the directory is removed."""
        for paths in self._spare.values():
            paths.pop(sandbox.private, None)

    @staticmethod
    def _reuse(spare: dict[str, None], sandbox: Sandbox, files: Mapping[str, bytes]) -> bool:
        if spare:
            with suppress(OSError):
                path = spare.popitem()[0]
                _write(path, files)
                os.rename(path, sandbox.private)
                return True
        return False


def _write(directory: str, files: Mapping[str, bytes]) -> None:
    """A file is written over in place, since emptying it would give up its block."""
    for name, content in files.items():
        file = os.open(f"{directory}/{name}", _FOR_WRITING, 0o600)
        try:
            if os.fstat(file).st_size > len(content):
                os.ftruncate(file, len(content))
            while content:
                content = content[os.write(file, content) :]
        finally:
            os.close(file)
