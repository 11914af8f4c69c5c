"""The test hosts themselves: a fault that did not strike would let every other test pass."""

import sys

from tests.hosts.network import until

LISTEN = """
import socket
listener = socket.socket(type=socket.SOCK_DGRAM)
listener.bind(("", 7000))
while True:
    print(listener.recv(99).decode(), end="", file=open("heard", "a"), flush=True)
"""
BOOT_ID = "/proc/sys/kernel/random/boot_id"


def test_a_cut_drops_one_direction_or_both_until_it_heals(hosts):
    one, two = hosts(2).hosts

    def hears(listener, speaker, word):
        speaker.shell(
            f"for _ in 1 2 3; do echo {word} >/dev/udp/{listener.ip}/7000; sleep .1; done"
        )
        return word in listener.shell("cat heard", check=False).stdout

    for host in (one, two):
        host.spawn(sys.executable, "-c", LISTEN)
    until(lambda: hears(one, two, "whole") and hears(two, one, "whole"))
    two.cut(receiving=False)
    until(lambda: hears(two, one, "half"))
    assert not hears(one, two, "half")
    two.cut()
    assert not hears(two, one, "cut")
    two.heal()
    until(lambda: hears(one, two, "healed") and hears(two, one, "healed"))


def test_a_crash_ends_every_process_and_keeps_the_disk(hosts):
    host = hosts(1)[1]
    host.spawn("sleep", "1000")
    (sleeper,) = until(lambda: [p for p in host.processes("sleep") if p.name() == "sleep"])
    host.shell(f"cat {BOOT_ID} >first-boot")
    host.crash()
    assert not sleeper.is_running()
    host.boot()
    first, second = host.run("cat", "first-boot", BOOT_ID).stdout.split()
    assert first != second


def test_a_host_has_a_route_to_its_peers_and_no_other(hosts):
    routes = hosts(1)[1].run("ip", "route").stdout.splitlines()
    assert [route.split()[0] for route in routes] == ["10.77.0.0/24"]
