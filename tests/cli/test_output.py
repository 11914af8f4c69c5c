import io
import sys

import pytest

from prorata_cli import output
from prorata_core.resources import Quantities


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


def test_users_text_cannot_act_on_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    output.say(output.Styled("\x1b[2J[red]\n\x9b\u202eé", "bold"))
    assert sys.stdout.getvalue() == "\x1b[1m" + r"\x1b[2J[red]\n\x9b\u202eé" + "\x1b[0m\n"


def test_a_piped_table_is_plain_aligned_and_uncut(capsys):
    output.table(["name", "n"], [["日本", 0], [output.Styled("", "red"), "x" * 200]])
    assert capsys.readouterr().out.splitlines() == ["NAME  N", "日本  0", "-     " + "x" * 200]


@pytest.mark.parametrize(
    "text", ["cpus:0.5;mem:512MiB", "disk:1.5GiB;gpus:2048", "disk:2TiB", "mem:0.5MiB"]
)
def test_amounts_are_shown_as_they_would_be_typed(text):
    assert output.amounts(Quantities.parse(text)) == text


def test_durations_are_rounded():
    assert [output.duration(s) for s in (-1, 200.4, 7510, 273_700)] == [
        "0s",
        "3m20s",
        "2h5m",
        "3d4h",
    ]
