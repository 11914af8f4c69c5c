"""Lends each task an API key that no other task is using: `python api_key_provider.py FILE`.

FILE has one key on each line. Append a line, and the cluster has one more within a second. Keys
are lent by line number, so remove lines only from the end.
"""

import sys
from pathlib import Path

from prorata_sdk import Grant, Provider


class ApiKeys(Provider):
    name = "keys"
    external = True  # The keys are the cluster's, however many agents run this.
    numbered = True  # The master picks which keys each task gets.

    def __init__(self, file: Path) -> None:
        self.file = file

    def keys(self) -> list[str]:
        return self.file.read_text(encoding="utf-8-sig").split()

    async def capacity(self) -> str:
        return f"api_keys:{len(self.keys())}"

    async def publish(self, grant: Grant) -> None:
        keys = self.keys()
        grant.env["API_KEYS"] = ",".join(keys[n] for n in grant.units["api_keys"])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python api_key_provider.py FILE")
    ApiKeys(Path(sys.argv[1])).run()
