"""Started by `Nanny.ensure_running`, with the nanny's directory."""

import sys
from pathlib import Path

from prorata_agent.supervisor.detaching import detach
from prorata_cluster.nanny.commands import Nanny
from prorata_cluster.nanny.loop import serve

if __name__ == "__main__":
    detach()
    serve(Nanny(Path(sys.argv[1])))
