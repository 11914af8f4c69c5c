import pickle

import pytest

from prorata_core.errors import ProrataError
from prorata_core.settings import load_settings


@pytest.fixture
def load(tmp_path):
    def load(*entries):
        path = tmp_path / "prorata.yaml"
        path.write_text("providers:\n" + "".join(f"  - {{{entry}}}\n" for entry in entries))
        return load_settings(path).providers

    return load


def test_the_three_types(load, tmp_path):
    providers = solver, scratch, listed, typed = load(
        "name: solver, type: pool, scope: external, resources: {seats: 2}, tokens: {seats: [7, b]}",
        "name: scratch, type: directory, path: data, capacity: 500GiB, nodes: {rack: 4}",
        "name: listed, type: command, command: [serve, --port, 80]",
        "name: typed, type: command, command: serve --port 80, timeout: 2m",
    )
    assert (str(solver.resources), solver.tokens) == ("seats:2", {"seats": ("7", "b")})
    assert (scratch.path, scratch.capacity) == (tmp_path / "data", 512_000_000)
    assert scratch.nodes == {"rack": ("4",)}
    assert (listed.command, listed.workdir) == (("serve", "--port", "80"), tmp_path)
    assert (typed.command, typed.timeout) == (("sh", "-c", "serve --port 80"), 120)
    assert pickle.loads(pickle.dumps(providers)) == providers


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ("name: a/b, type: pool, resources: {s: 1}", "is not a provider's name"),
        ("name: a, type: nfs", "'pool', 'directory' or 'command'"),
        ("name: a, type: pool, scope: global, resources: {s: 1}", "'local' or 'external'"),
        ("name: a, type: pool", "the pool provider a has no resources"),
        ("name: a, type: pool, resources: {s: 1.5}", "tokens are whole"),
        ("name: a, type: pool, resources: {s: 1e9}", "too many tokens"),
        ("name: a, type: pool, resources: {disk: 1}", "use type: directory"),
        ("name: a, type: pool, resources: {s: 1}, path: /x", "path is for type: directory"),
        ("name: a, type: pool, resources: {s: 2}, tokens: {s: [x, x]}", "name each once"),
        ("name: a, type: pool, resources: {s: 1}, tokens: {t: [x]}", "has 0 of 't'"),
        ("name: a, type: pool, resources: {s: 1}, tokens: {s: ['x,y']}", "no comma"),
        ("name: a, type: pool, resources: {s: 1}, smallest_unit: {cpus: 1}", "a has no cpus"),
        ("name: a, type: directory, capacity: 1GiB", "has no path"),
        ("name: a, type: directory, path: '', capacity: 1GiB", "has no path"),
        ("name: a, type: directory, path: /x, capacity: 0", "has no capacity"),
        ("name: a, type: directory, path: /x, capcity: 1", "did you mean capacity?"),
        ("name: a, type: command, command: ''", "has no command"),
    ],
)
def test_a_mistake_is_named_in_one_line(load, entry, reason):
    with pytest.raises(ProrataError) as raised:
        load(entry)
    assert reason in str(raised.value)
    assert "\n" not in str(raised.value)
