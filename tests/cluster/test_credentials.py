import pytest
import trustme

from prorata_cluster.credentials import checked_ca, make_credentials
from prorata_core.access import ADMIN, AGENT, token_digest
from prorata_core.errors import Invalid
from prorata_core.home import Home
from prorata_core.settings import TlsSettings, parse_settings


def credentials(directory, **principals):
    return make_credentials(Home(directory), parse_settings({"principals": principals}, directory))


def test_tokens_are_private_and_last_until_their_principal_goes(tmp_path):
    first = credentials(tmp_path, ads={"roles": ["eng/ads"]})
    files = [tmp_path / "token", tmp_path / "tokens/agent", tmp_path / "tokens/ads"]
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    admin, agent, ads = (file.read_text().strip() for file in files)
    assert first.keyring.first_digests["ads"] == token_digest(ads)
    assert first.keyring.built_in(token_digest(agent)) == AGENT
    second = credentials(tmp_path)
    assert second.keyring.built_in(token_digest(admin)) == ADMIN
    assert "ads" not in second.keyring.first_digests


def test_a_token_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "t").write_bytes(("x" * 20 + "\r\n").encode("utf-8-sig"))
    assert credentials(tmp_path, ads={"token_file": "t"}).keyring.first_digests[
        "ads"
    ] == token_digest("x" * 20)


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "is short"), ("two words " * 3, "not a token"), ("x" * 20, "have one token")],
)
def test_a_bad_token_is_refused(tmp_path, content, message):
    (tmp_path / "t").write_text(content)
    with pytest.raises(Invalid, match=message):
        credentials(tmp_path, ads={"token_file": "t"}, sales={"token_file": "t"})


def test_a_certificate_is_tried_before_it_is_used(tmp_path):
    authority, other = trustme.CA(), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    blobs = {"cert": issued.cert_chain_pems[0], "key": issued.private_key_pem}
    for name, blob in (blobs | {"ca": authority.cert_pem, "other": other.cert_pem}).items():
        blob.write_to_path(tmp_path / name)

    def check(host="127.0.0.1", key="key", ca="ca"):
        tls = TlsSettings(cert=tmp_path / "cert", key=tmp_path / key, ca=tmp_path / ca)
        return checked_ca(tls, host)

    assert check() == authority.cert_pem.bytes()
    with pytest.raises(Invalid, match="not valid for 'head'"):
        check(host="head")
    with pytest.raises(Invalid, match="clients would refuse"):
        check(ca="other")
    with pytest.raises(Invalid, match="the certificate's own key"):
        check(key="ca")
    with pytest.raises(Invalid, match="there is no file"):
        check(key="missing")
