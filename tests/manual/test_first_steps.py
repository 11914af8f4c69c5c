"""The README and the tutorial."""

import csv

import pytest

from tests.manual.terminal import programs_of, set_up


@pytest.mark.shows("README.md")
def test_the_readme_gets_a_cluster_running(alone, commands):
    alone.enter_checkout()
    # The environment is installed already, and read-only here.
    printed = alone.type_all(commands, {"make": "make --assume-old=.venv/.installed"})
    assert "eng/build" in printed
    assert "http://127.0.0.1:5050/" in printed
    assert not alone.host.processes("raylet")


@pytest.mark.shows("tutorial.md")
def test_two_teams_go_from_up_to_a_bill(hosts, terminal, commands):
    user = terminal(*set_up(hosts(1).hosts), programs_of("services"))
    user.type_all(commands)
    bill = list(csv.DictReader(user.read("bill.csv").splitlines()))
    assert {row["owner"]: row["attempts"] for row in bill} == {"ann": "1", "bob": "6"}
    assert all(float(row["cpus_hours"]) >= 8 / 3600 for row in bill if row["owner"] == "bob")
