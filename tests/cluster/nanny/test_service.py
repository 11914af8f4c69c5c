import pytest

from prorata_cluster.nanny.service import ray_node
from prorata_core.errors import Invalid


@pytest.mark.parametrize("typed", [["--address=head:6379"], ["--address", "head:6379"]])
def test_a_worker_waits_for_the_head_that_its_options_name(typed):
    node = ray_node([*typed, "--num-cpus=2"], [])
    assert (node.head_address, node.up) == ("head:6379", ())


@pytest.mark.parametrize(
    ("ray_options", "up_options", "complaint"),
    [
        (["--num-cpus=2"], [], "either --head"),
        (["--address="], [], "either --head"),
        (["--head", "--address=head:6379"], [], "either --head"),
        (["--address=head"], [], "HOST:6379"),
        (["--head", "--block"], [], "drop --block"),
        (["--address=head:6379"], ["--bind", "0.0.0.0"], "--bind is for the head"),
    ],
)
def test_options_that_could_never_work_are_refused(ray_options, up_options, complaint):
    with pytest.raises(Invalid, match=complaint):
        ray_node(ray_options, up_options)
