"""Reading and trimming a store's audit log, on a thread so that the loop goes on."""

import asyncio

from prorata_core import audit
from prorata_core.store import FencedStore
from prorata_core.wire.principals_pb2 import AuditLog, AuditQuery

EXPIRY_INTERVAL_SECONDS = 86_400.0


async def read_audit_log(store: FencedStore, query: AuditQuery) -> AuditLog:
    rows = store.rows(audit.SERIES, query.since, query.until, newest_first=True)
    return await asyncio.to_thread(audit.select, rows, query)


async def expire_audit_log(store: FencedStore, now: float) -> None:
    await asyncio.to_thread(store.expire_rows, audit.SERIES, now - audit.KEPT_SECONDS)
