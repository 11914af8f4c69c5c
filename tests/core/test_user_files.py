"""Every file that a user names has a limit, whatever reads it."""

from pathlib import Path

import pytest
from pydantic import TypeAdapter

from prorata_cluster.credentials import checked_ca, read_token
from prorata_core import limits
from prorata_core.endpoint import Endpoint
from prorata_core.errors import OverLimit
from prorata_core.settings import parse_settings
from prorata_sim.json_input import read_json


@pytest.fixture
def vast(tmp_path) -> Path:
    with (tmp_path / "vast").open("wb") as file:
        file.truncate(300 << 20)
    return tmp_path / "vast"


def test_a_vast_token_or_certificate_is_refused(vast, monkeypatch):
    with pytest.raises(OverLimit, match="is it a token"):
        read_token(vast)
    with pytest.raises(OverLimit, match="is it a PEM file"):
        checked_ca(parse_settings({"tls": {"cert": vast, "key": vast}}).tls, "localhost")
    monkeypatch.setenv("PRORATA_HOME", str(vast.parent))
    monkeypatch.setenv("PRORATA_CA_FILE", str(vast))
    with pytest.raises(OverLimit, match="vast is over 4 MiB"):
        Endpoint.find("localhost")


def test_json_of_too_many_values_is_refused(tmp_path):
    (tmp_path / "s.json").write_text(f"[{'0,' * limits.JSON_FILE_VALUES}0]")
    with pytest.raises(OverLimit, match="values; is it a scenario"):
        read_json(tmp_path / "s.json", TypeAdapter(list[int]), "a scenario")
