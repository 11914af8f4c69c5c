from pathlib import Path

from prorata_cli.options import settings_file


def test_the_settings_file_has_a_name_that_holds_in_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert settings_file(None) is None
    (tmp_path / "other.yaml").touch()
    assert settings_file(Path("other.yaml")) == tmp_path / "other.yaml"
    (tmp_path / "prorata.yaml").touch()
    assert settings_file(None) == tmp_path / "prorata.yaml"
