import pytest

from prorata_core.endpoint import Endpoint
from prorata_core.errors import Invalid, Unavailable


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("PRORATA_MASTER", "PRORATA_TOKEN", "PRORATA_CA_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PRORATA_HOME", str(tmp_path))
    (tmp_path / "address").write_text("127.0.0.1:6000\n")
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    return tmp_path


def test_the_local_cluster_is_found_with_its_token():
    assert Endpoint.find() == Endpoint("127.0.0.1:6000", "secret")


def test_the_local_token_is_not_shown_to_another_cluster(monkeypatch):
    assert Endpoint.find("head.example") == Endpoint("head.example:5052", "")
    monkeypatch.setenv("PRORATA_TOKEN", "theirs")
    assert Endpoint.find("head.example").token == "theirs"


def test_no_cluster_says_how_to_start_one(home):
    (home / "address").unlink()
    with pytest.raises(Unavailable, match="prorata up"):
        Endpoint.find()


@pytest.mark.parametrize("address", ["http://head:5050", "head:0", "head:99999", "a b"])
def test_a_bad_address_is_refused(address):
    with pytest.raises(Invalid, match="host and gRPC port"):
        Endpoint.find(address)
