"""Ray Serve as its manual starts it, with no word of a port."""

import sys

from ray import serve

TEAM = sys.argv[1]


@serve.deployment
def answer():
    return TEAM


serve.run(answer.bind(), blocking=True)
