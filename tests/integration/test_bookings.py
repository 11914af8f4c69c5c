"""A booking on a real cluster that is full of borrowers."""

from datetime import datetime

# Deaf to SIGTERM, so it holds its CPU for the whole grace.
STUBBORN = ("sh", "-c", "trap '' TERM; exec sleep 600")


def test_a_booked_job_waits_then_starts_and_only_the_borrowers_in_its_way_die(
    cluster, record_property
):
    def running():
        tasks = cluster.json("tasks")
        return {t["id"] for t in tasks if t["state"] == "running" and t["role"] == "eng/build"}

    run = ("run", "--detach")
    filler = ("--role", "eng/build", "--preemptible", "--replicas", "12")
    borrowers = cluster.ok(*run, *filler, "--", *STUBBORN).strip()
    try:
        before = cluster.until(lambda: len(tasks := running()) == 12 and tasks)
        work = ("--shape", "cpus:1", "--count", "1", "--duration", "10m")
        cluster.ok("book", "create", "launch", "--role", "sales", *work, "--start", "+1h")
        stamp = cluster.directory / "booked-job-started"
        command = ("sh", "-c", f"date +%s.%N > {stamp}")
        job = cluster.ok(*run, "--booking", "launch", "--", *command).strip()
        booking = cluster.json("book", "update", "launch", "--start", "+7s")
        cluster.ok("wait", job)

        late_seconds = (
            float(stamp.read_text()) - datetime.fromisoformat(booking["start"]).timestamp()
        )
        record_property("late_seconds", late_seconds)
        print(f"the booked job started {late_seconds:.3f} s into its booking")
        assert late_seconds >= 0
        assert len(before - running()) == 1
    finally:
        cluster.prorata("kill", borrowers)
        cluster.prorata("book", "cancel", "launch")
    cluster.until(lambda: not running())
