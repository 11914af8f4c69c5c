"""Why a demand is waiting."""

from prorata_master.allocator.claims import Claims
from prorata_master.allocator.clients import Client
from prorata_master.allocator.holds import Holds
from prorata_master.allocator.ledger import Ledger
from prorata_master.allocator.model import Explanation


class Explainer:
    def __init__(self, ledger: Ledger, holds: Holds, claims: Claims, now: float) -> None: ...

    def explain(self, client: Client) -> list[Explanation]:
        return []
