"""Runs more seeds than the suite does: `python -m tests.chaos.simulation --seeds 10000`."""

import argparse
import logging
import signal
import sys
import time
import traceback
from collections import Counter

from tests.chaos.simulation.job_storm import JobStorm
from tests.chaos.simulation.storm import Storm
from tests.chaos.simulation.sweep_storm import SweepStorm

_STORMS = {storm.name: storm for storm in (Storm, JobStorm, SweepStorm)}
_PATIENCE_SECONDS = 60  # of CPU, where a seed takes a quarter of one


def give_up(*_: object) -> None:
    raise TimeoutError(f"still running after {_PATIENCE_SECONDS} CPU s")


def show_log(storm: Storm | JobStorm) -> None:
    began = storm.cluster.now

    def stamp(record: logging.LogRecord) -> bool:
        record.simulated = storm.cluster.now - began
        return True

    logging.basicConfig(
        level=logging.INFO, format="%(simulated)8.3f %(name)s %(message)s", stream=sys.stdout
    )
    logging.getLogger().handlers[0].addFilter(stamp)
    storm.run()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storm", choices=_STORMS, default=Storm.name)
    parser.add_argument("--seeds", type=int, default=1000, help="how many")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--log", type=int, metavar="SEED", help="tell what happens in one seed")
    options = parser.parse_args()
    storm = _STORMS[options.storm]
    if options.log is not None:
        show_log(storm(options.log))
        return 0
    logging.disable()
    seen: Counter[str] = Counter()
    failed = 0
    signal.signal(signal.SIGVTALRM, give_up)
    for seed in range(options.first, options.first + options.seeds):
        signal.setitimer(signal.ITIMER_VIRTUAL, _PATIENCE_SECONDS)
        try:
            seen += storm.simulate(seed)
        except Exception as error:
            failed += 1
            where = traceback.extract_tb(error.__traceback__)[-1].name
            print(f"seed {seed}: {type(error).__name__} in {where}: {error}", flush=True)
    print(", ".join(f"{name} {count:,}" for name, count in sorted(seen.items())))
    print(f"{options.seeds - failed} passed, {failed} failed, in {time.process_time():.0f} CPU s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
