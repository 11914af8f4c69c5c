"""A shell, outputs and a checkpoint of a job that runs in an image."""

from prorata_sdk.jobs import JobRequest
from tests.jobs.conftest import cluster, master_settings, queue_store  # noqa: F401


async def test_a_shell_in_an_image(cluster, image):  # noqa: F811
    await cluster.add_agents()
    ann = await cluster.client_of("ads-team")
    request = JobRequest([], "cpus:0.5;mem:128", image=image, outputs=["out"])
    typed = b'cat /app/greeting | tee "$PRORATA_CHECKPOINT_DIR/saved" >out; tty; exit 3\n'
    async with ann.interactive(request) as job, ann.shell_in(job, terminal=(24, 80)) as process:
        done = await process.communicate(typed)
    assert (done.returncode, b"/dev/pts/0" in done.stdout) == (3, True), done.stdout
    for path, options in ("out", {}), ("saved", {"checkpoint": True}):
        copy = await ann.copy(job.id, path, cluster.directory, **options)
        assert copy.read_text() == "hello\n"
