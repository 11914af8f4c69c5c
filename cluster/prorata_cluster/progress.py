"""What a long operation has to say meanwhile. The CLI prints it, and a program may listen too."""

import logging

progress = logging.getLogger("prorata_cluster")
progress.setLevel(logging.INFO)
