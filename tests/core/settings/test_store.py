import pytest

from prorata_core.errors import Invalid
from prorata_core.settings import load_settings, parse_settings


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://me:hunter2@db:5433/prorata", "postgresql://me@db:5433/prorata"),
        ("postgres://me:hunter2%40?#@[::1],b:1/x?sslmode=require", "postgresql://me@[::1],b:1/x"),
        ("postgresql:///x?host=/run/postgresql&password=hunter2", "postgresql:///x"),
    ],
)
def test_the_password_shows_in_no_form_of_the_settings(url, shown):
    settings = parse_settings({"store": url})
    assert (settings.store.secret, str(settings.store)) == (url, shown)
    assert "hunter2" not in f"{settings} {settings!r} {settings.store.scrubbed(url)}"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("store: postgresql://me:a@hunter2@db/x", "write @ as %40"),
        ("store: postgresql://me:hunter2/a@db/x", "/ as %2F"),
        ("store: postgresql://me:hunter2%@db/x", "% as %25"),
        ("store: postgresql://me:hunter2 a@db/x", "a space as %20"),
        ("store: postgresql://me:hunter2/x", "not of the form"),
        ("store: mysql://me:hunter2@db/x", "write postgresql://"),
        ("store: {url: 'postgresql://me:hunter2@db/x'}", "write postgresql://"),
        ("store:postgresql://me:hunter2@db/x", "should be keys with values"),
        ("{store:postgresql://me:hunter2@db/x}", "a space after the colon"),
        ("masters: [a, a]", "twice"),
        ("masters: ['a:5052']", "with no port"),
        ("masters: [a]\nadvertise: b", "remove advertise"),
        ("leader_lease: 0.1s", "leader_lease"),
    ],
)
def test_a_mistake_is_named_without_the_password(tmp_path, text, complaint):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(Invalid, match=complaint) as refusal:
        load_settings(tmp_path / "p.yaml")
    assert "hunter2" not in str(refusal.value)


def test_masters_may_lack_their_brackets():
    assert parse_settings({"masters": "a, b"}).masters == ("a", "b")
