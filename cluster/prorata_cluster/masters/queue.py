"""The queue of one term. Its master starts it early, so that a takeover waits for no import.

It reads its master's spec and then the term from stdin, and ends when that closes. No queue serves
two terms, because another may have changed the jobs between them.
"""

import asyncio
import logging
import sys

from prorata_cluster.masters.spec import MasterSpec
from prorata_core.errors import ProrataError
from prorata_core.garbage import collect_seldom
from prorata_core.logs import log_to
from prorata_jobs.service.server import QueueServer

_log = logging.getLogger("prorata.jobs")

_CHECK_SECONDS = 0.5


async def serve(spec: MasterSpec, term: int) -> None:
    home, settings = spec.home, spec.settings
    server = QueueServer(
        spec.endpoint, home.state, home.job_logs, settings.logs, settings.store, term
    )
    this = asyncio.current_task()
    assert this
    loop = asyncio.get_running_loop()

    def leave() -> None:
        loop.remove_reader(sys.stdin)
        this.cancel()

    loop.add_reader(sys.stdin, leave)
    await server.start()
    try:
        while not server.is_superseded:
            await asyncio.sleep(_CHECK_SECONDS)
    finally:
        await server.stop()


def main() -> None:
    if not (text := sys.stdin.readline()):
        return
    spec = MasterSpec.from_json(text)
    log_to(spec.home.logs / "jobs.log")
    import prorata_jobs.service.postgres.logs  # noqa: F401  (now, and not at the takeover)

    collect_seldom()
    if term := sys.stdin.readline():
        try:
            asyncio.run(serve(spec, int(term)))
        except ProrataError as error:
            _log.error("the job queue cannot start: %s", error)
        except asyncio.CancelledError:
            _log.info("the job queue has stopped")


if __name__ == "__main__":
    main()
