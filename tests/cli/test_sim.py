"""`prorata sim replay` and `prorata sim fairness`."""

import json

import pytest

from prorata_cli.main import run

STEPS = [
    {"op": "add_agent", "id": "a1", "resources": "mem:1GiB;cpus:4"},
    {"op": "add_framework", "id": "f", "roles": ["eng"]},
    {"op": "allocate"},
    {"op": "allocate"},
]
CASE = {
    "name": "even",
    "cluster": {"cpus": 8},
    "roles": {"a": {"task": {"cpus": 1}, "weight": 3}, "b": {"task": {"cpus": 1}}},
}


@pytest.fixture
def sim(tmp_path, capsys):
    def sim(command, content, *options, encoding="utf-8"):
        path = tmp_path / "input.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return run(["sim", command, str(path), *options]), *capsys.readouterr()

    return sim


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_replay_prints_each_cycle(sim, encoding):
    code, out, _ = sim(
        "replay", {"steps": STEPS}, "--json", "--fairness", "mesos", encoding=encoding
    )
    first, second = json.loads(out)
    offer = {"framework": "f", "role": "eng", "agent": "a1", "resources": "cpus:4;mem:1024"}
    assert (code, first["offers"], second["offers"]) == (0, [offer], [])
    assert isinstance(first["cpu_seconds"], float)


def test_replay_shows_a_table(sim):
    _, out, _ = sim("replay", {"steps": STEPS})
    assert out.splitlines()[1].split() == ["1", "f", "eng", "a1", "cpus:4;mem:1024"]


def test_fairness_prints_mean_tasks(sim):
    code, out, _ = sim("fairness", [CASE], "--json")
    assert (code, json.loads(out)) == (0, {"even": {"a": 6, "b": 2}})


@pytest.mark.parametrize(
    ("command", "content", "cause"),
    [
        ("replay", "{", "not valid JSON"),
        ("replay", '{"steps": [], "steps": []}', "'steps' is given twice"),
        ("replay", [CASE], "not a scenario"),
        ("replay", {"steps": [{"op": "explode"}]}, "steps[0]"),
        ("replay", {"steps": [STEPS[0] | {"resources": "cpus:-1"}]}, "cpus is '-1'"),
        ("replay", {"steps": [STEPS[0], STEPS[0]]}, "steps[1], add_agent: there is already"),
        ("replay", {"steps": [{"op": "revive", "framework": "g"}]}, "no framework 'g'"),
        ("replay", {"steps": [{"op": "set_weight", "role": "a", "weight": 0}]}, "weight of a"),
        ("replay", {"steps": [{"op": "finish", "framwork": "f"}]}, "framwork"),
        ("fairness", {"steps": STEPS}, "not a list of fairness cases"),
        ("fairness", [CASE, CASE], "2 cases named 'even'"),
        ("fairness", [CASE | {"roles": {"a": {"task": {}}}}], "give some resources"),
        ("fairness", [CASE | {"cluster": {"cpus": 1e9}}], "make them larger"),
    ],
)
def test_a_bad_file_gets_one_line(sim, command, content, cause):
    code, out, error = sim(command, content)
    assert (code, out, error.count("\n")) == (1, "", 1)
    assert cause in error
