import pytest

from prorata_core.containers import Volume, container_of, container_to_wire, parse_reference
from prorata_core.errors import Invalid, OverLimit, ProrataError
from prorata_core.wire import common_pb2 as pb

DIGEST = "@sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("python", "docker.io/library/python:latest"),
        (" docker://python:3.12\n", "docker.io/library/python:3.12"),
        ("docker:dind", "docker.io/library/docker:dind"),
        ("ads/my--train_er:V2", "docker.io/ads/my--train_er:V2"),
        ("localhost/a", "localhost/a:latest"),
        ("[::1]:5000/a/b", "[::1]:5000/a/b:latest"),
        (f"registry.example.com/a:v1{DIGEST}", f"registry.example.com/a{DIGEST}"),
    ],
)
def test_a_reference_is_read_as_docker_reads_it(typed, meant):
    assert str(parse_reference(typed)) == str(parse_reference(meant)) == meant


@pytest.mark.parametrize(
    "typed",
    [
        *("", "--privileged", "-v/:/host", "-a.b/c", "a b", "a\nb", "a\0", "Upper", "/srv/image"),
        *("./image", "../a/b", "a.b/../c", "a@sha256:12", "https://a.example/b", "a:", "a:é"),
        *("oci:/srv/image", "oci:image", "dir:5000/x", "docker-archive:a.tar", "docker://dir:x"),
        *("containers-storage:a", "docker-daemon:a:b", "a" * 500 + "!", b"\xff"),
    ],
)
def test_what_names_no_image_in_a_registry_is_refused(typed):
    with pytest.raises(Invalid):
        parse_reference(typed)


def test_a_reference_has_a_limit():
    with pytest.raises(OverLimit):
        parse_reference("a" * 513)


def container(*volumes, **docker):
    mounts = [{"container_path": "/data/", "mode": "RO", **volume} for volume in volumes]
    info = {"type": "DOCKER", "docker": {"image": "a", **docker}, "volumes": mounts}
    return container_of(pb.TaskInfo(container=info))


def test_a_host_path_may_be_given_in_each_of_mesoss_ways():
    found = container(
        {"host_path": "/srv"},
        {"source": {"type": "HOST_PATH", "host_path": {"path": "/srv"}}},
        {"source": {"type": "DOCKER_VOLUME", "docker_volume": {"driver": "local", "name": "/srv"}}},
    )
    assert set(found.volumes) == {Volume("/srv", "/data", read_only=True)}


def test_only_the_sdks_images_are_pulled_each_time_by_default():
    assert container_of(pb.TaskInfo(container=container_to_wire("a"))).always_pull
    assert container(force_pull_image=True).always_pull
    assert not container().always_pull


@pytest.mark.parametrize(
    ("volumes", "docker", "named"),
    [
        ([], {"network": "BRIDGE"}, "networks"),
        ([], {"port_mappings": [{}]}, "port mappings"),
        ([], {"volume_driver": "nfs"}, "volume drivers"),
        ([{}], {}, "needs a host_path"),
        ([{"host_path": "/a\0"}], {}, "NUL"),
        ([{"host_path": "/a"}] * 101, {}, "too many"),
        *(([{"host_path": "/a", "container_path": p}], {}, "such as") for p in ("/", "a", "/a/..")),
        ([{"image": {"type": "DOCKER"}}], {}, "from images"),
        ([{"source": {"type": "SECRET"}}], {}, "SECRET"),
        ([{"source": {"type": "DOCKER_VOLUME", "docker_volume": {"name": "a"}}}], {}, "DOCKER_V"),
    ],
)
def test_the_rest_is_refused_by_name(volumes, docker, named):
    with pytest.raises(ProrataError, match=named):
        container(*volumes, **docker)
