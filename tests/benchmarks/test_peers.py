"""The comparison with other systems: what it divides by what, and whom it leaves out."""

from benchmarks import peers
from benchmarks.peers import BUSY, CORES, Figures


def at(rates):
    return {at_once: Figures(100, [rate], 1.0) for at_once, rate in rates.items()}


def test_a_peer_counts_at_its_best_and_only_those_that_ran_are_compared():
    results = {
        "prorata_run": at({CORES: 300, BUSY + 1: 500}),
        "prorata_framework": at({CORES: 600, 100: 900}),
        "hyperqueue": at({CORES: 100, 100: 200}),
        "plain_ray": at({CORES: 1_000, 100: 500}),
    }
    assert [ratio for _, ratio, _ in peers.ratios(results)] == [1.5, 2.5, 0.9]


def test_a_peer_that_is_not_installed_is_skipped_by_name(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("benchmarks.launchers.slurm._PATH", str(tmp_path))
    peers.main(["--only", "slurm", "xargs", "--tasks", "20", "--rounds", "1", "--at-once", "2"])
    _, slurm, xargs = capsys.readouterr().out.splitlines()
    assert "skipped; it needs Slurm" in slurm
    assert xargs.split()[:3] == ["xargs", "2", "20"]
