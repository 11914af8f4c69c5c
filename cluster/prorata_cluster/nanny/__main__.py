"""Started with the nanny's directory: by `Nanny.ensure_running`, or by an earlier nanny."""

import sys
from pathlib import Path

from prorata_agent.supervisor.detaching import detach
from prorata_cluster.nanny.commands import Nanny
from prorata_cluster.nanny.loop import AS_SERVICE, IN_PLACE, serve

if __name__ == "__main__":
    nanny, options = Nanny(Path(sys.argv[1])), sys.argv[2:]
    if AS_SERVICE in options:
        from prorata_cluster.nanny.service import serve_in_foreground

        serve_in_foreground(nanny)
    else:
        if IN_PLACE not in options:
            detach()
        serve(nanny)
