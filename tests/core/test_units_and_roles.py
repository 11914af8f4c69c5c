import pytest
from hypothesis import given
from hypothesis import strategies as st

from prorata_core.errors import Invalid
from prorata_core.roles import check_role, is_within, lineage
from prorata_core.units import format_duration, parse_amount, parse_bytes, parse_duration


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        (90, 90),
        ("30s", 30),
        ("1.5h", 5400),
        ("1h30m", 5400),
        (" 2 Days 4 h", 187_200),
        ("250ms", 0.25),
        ("1:30:00", 5400),
        ("100:00:00", 360_000),
        ("90:30", 5430),
        ("00:00:01.5", 1.5),
        ("2-12", 216_000),
        ("2-12:30", 217_800),
        ("2-12:30:15", 217_815),
    ],
)
def test_durations(typed, seconds):
    assert parse_duration(typed) == seconds


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "-1s",
        "1h30",
        "soon",
        "1 fortnight",
        "nan",
        True,
        "1:",
        "1:2:3:4",
        "1-",
        "1:30h",
        "-1:30:00",
        "2026-03-01",
    ],
)
def test_what_is_not_a_duration(typed):
    with pytest.raises(Invalid, match="not a duration"):
        parse_duration(typed)


@given(st.integers(0, 10**9))
def test_a_duration_reads_back(milliseconds):
    assert parse_duration(format_duration(milliseconds / 1000)) == pytest.approx(
        milliseconds / 1000
    )


@pytest.mark.parametrize("typed", ["1GiB", "1 gb", "1G", "1024", 1024, "1048576KiB"])
def test_sizes_are_in_mib(typed):
    assert parse_amount("mem", typed) == 1_024_000


@pytest.mark.parametrize("role", ["", "/a", "a/", "a//b", "a/*", "..", "-a", "a b", "a\0", "a(b)"])
def test_what_is_not_a_role(role):
    with pytest.raises(Invalid, match="write a path such as"):
        check_role(role)


def test_roles_nest_by_whole_parts():
    assert list(lineage("eng/ads/web")) == ["eng/ads/web", "eng/ads", "eng"]
    assert is_within("eng/ads", "eng")
    assert not is_within("engine", "eng")


def test_a_size_in_bytes_is_exact_and_needs_its_unit():
    assert [parse_bytes("it", text) for text in ("100B", "1KiB", "1.5 mb")] == [100, 1024, 3 << 19]
    with pytest.raises(Invalid, match="with its unit"):
        parse_bytes("it", "100")
