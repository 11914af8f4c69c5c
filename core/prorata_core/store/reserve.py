"""Room that a store sets aside, to go on working when its disk is full.

It is inside the store's own files, as free pages and as the journal's length. Room that was
handed back to the file system when needed would go to whatever is filling the disk.
"""

import os
import sqlite3
from pathlib import Path

from prorata_core.disk import FULL_BELOW_BYTES, DiskSpace, opened
from prorata_core.store.faults import is_passing
from prorata_core.store.file import companion

_PAGES_BYTES = 4 << 20
_JOURNAL_BYTES = 2 << 20


def replenish(path: Path, db: sqlite3.Connection) -> str | None:
    """Regain what has been used. If the disk has no room to spare, say so."""
    try:
        if _regain(path, db):
            return None
    except (OSError, sqlite3.OperationalError) as error:
        # A quota shows only as a write that fails.
        if not is_passing(error):
            raise
    return f"the disk of {path} is full, and the store is living on its reserve; free some space"


def _regain(path: Path, db: sqlite3.Connection) -> bool:
    """Try to allocate the reserve again, and say whether there was room."""
    journal = companion(path, "journal")
    journal_lacks = max(_JOURNAL_BYTES - (journal.stat().st_size if journal.exists() else 0), 0)
    if db.execute("SELECT 1 FROM reserve").fetchone():  # An earlier try was cut short.
        db.execute("DELETE FROM reserve")
    pages_lack = max(_PAGES_BYTES - _bytes_left(db), 0)
    if DiskSpace.of(path).free < FULL_BELOW_BYTES + journal_lacks + pages_lack:
        return False
    if journal_lacks:
        with opened(journal, os.O_RDWR | os.O_CREAT) as descriptor:
            os.posix_fallocate(descriptor, 0, _JOURNAL_BYTES)
    if pages_lack > _PAGES_BYTES // 4:
        # Two commits, since SQLite need not write pages that one both fills and frees.
        db.execute("INSERT INTO reserve VALUES (zeroblob(?))", (_PAGES_BYTES,))
        db.execute("DELETE FROM reserve")
    return True


def _bytes_left(db: sqlite3.Connection) -> int:
    query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
    return int(db.execute(query).fetchone()[0])
