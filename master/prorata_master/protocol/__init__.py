"""The master's protocol state: an event and the time go in, effects come out."""

from prorata_master.protocol.master import STORE_VERSION, Master, master_id

__all__ = ["STORE_VERSION", "Master", "master_id"]
