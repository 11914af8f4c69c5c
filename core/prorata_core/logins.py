"""The masters and tokens that `prorata login` has saved. The first is the one that commands use."""

import json
from dataclasses import asdict, dataclass, field

from prorata_core import limits
from prorata_core.errors import Invalid, storage_errors
from prorata_core.home import Home, write_private
from prorata_core.user_files import read_user_file

_FILE = "logins.json"


@dataclass(frozen=True, slots=True)
class Login:
    address: str
    """As an `Endpoint` has it."""
    token: str = field(repr=False)
    ca: str = field(default="", repr=False)

    def covers(self, address: str) -> bool:
        """A token goes only to the masters that it was saved for."""
        return set(address.split(",")) <= set(self.address.split(","))


def load(home: Home) -> list[Login]:
    path = home.path / _FILE
    if not path.exists():
        return []
    content = read_user_file(path, limits.CREDENTIAL_FILE_BYTES, "the right file")
    try:
        return [Login(**{k: v.strip() for k, v in each.items()}) for each in json.loads(content)]
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise Invalid(f"{path} is damaged; delete it, and run `prorata login` again") from None


def save(home: Home, logins: list[Login]) -> None:
    path = home.path / _FILE
    with storage_errors("write", path):
        home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(path, json.dumps([asdict(login) for login in logins], indent=2) + "\n")
