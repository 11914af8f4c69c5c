"""Taking back what was lent."""

from prorata_master.allocator.claims import Claims
from prorata_master.allocator.clients import Client
from prorata_master.allocator.ledger import Ledger
from prorata_master.allocator.model import Reclaim
from prorata_master.allocator.pools import Pool


class Reclaimer:
    def __init__(self, ledger: Ledger, claims: Claims) -> None: ...

    def consider(self, *clients: Client) -> None: ...

    def reconsider(self) -> None: ...

    def earmarks_changed(self, agent: Pool) -> None: ...

    def next_wake(self) -> float | None:
        return None

    def run(self, now: float) -> list[Reclaim]:
        return []
