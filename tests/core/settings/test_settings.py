import re
from pathlib import Path

import pytest

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit
from prorata_core.resources import Quantities, parse_resources
from prorata_core.settings import (
    PrincipalSettings,
    RoleSettings,
    Settings,
    TlsSettings,
    load_settings,
)
from prorata_core.settings.cluster import AutoscalerSettings, BookingCaps

CLEAN = """\
fairness: mesos
reclaim_grace: 90s
roles:
  eng: {weight: 3, guarantee: {cpus: 0.5, mem: 4096}}
  eng/ads:
    limit: {gpus: 0}
    bookable: true
    booking_caps: {at_once: 0.5}
principals:
  ads-team: {roles: [eng/ads]}
"""


@pytest.fixture
def load(tmp_path):
    def load(content: str | bytes) -> Settings:
        path = tmp_path / "prorata.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(path)

    return load


def test_values_arrive_in_their_units(load):
    settings = load(CLEAN)
    assert (settings.fairness, settings.reclaim_grace) == ("mesos", 90)
    assert settings.roles["eng"].guarantee == Quantities({"cpus": 500, "mem": 4_096_000})
    assert settings.roles["eng/ads"].limit == {"gpus": 0}
    assert settings.principals["ads-team"].roles == ("eng/ads",)


SAME = {
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "a byte order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "a document marker and no last newline": "---\n" + CLEAN.rstrip(),
    "4GB": CLEAN.replace("4096", "4GB"),
    "4 GiB": CLEAN.replace("4096", "4 GiB"),
    "a bare fraction": CLEAN.replace("cpus: 0.5", "cpus: .5"),
    "a quoted number": CLEAN.replace("weight: 3", "weight: '3'"),
    "the text notation": CLEAN.replace("{cpus: 0.5, mem: 4096}", "cpus:0.5;mem:4GiB"),
    "minutes and seconds": CLEAN.replace("90s", "1m 30s"),
    "Slurm's form": CLEAN.replace("90s", "0:01:30"),
    "a merge": CLEAN.replace("{cpus: 0.5, mem: 4096}", "{<<: [&c {cpus: 0.5}, *c], mem: 4096}"),
    "yes": CLEAN.replace("true", "yes"),
    "a percentage": CLEAN.replace("at_once: 0.5", "at_once: 50%"),
    "one role with no list": CLEAN.replace("[eng/ads]", "eng/ads"),
    "an empty section": CLEAN + "providers:\n",
}


@pytest.mark.parametrize("typed", SAME.values(), ids=SAME)
def test_a_file_as_people_type_it_reads_the_same(load, typed):
    assert load(typed) == load(CLEAN)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("roles:\n  eng: {wieght: 2}", "unknown key 'roles.eng.wieght'; did you mean weight?"),
        ("roles:\n  eng:\nweight: 2", "unknown key 'weight'; it belongs in another section"),
        ("roles:\n  eng: {weight:2}", "put a space after the colon"),
        ("roles:\n  eng: {}\n  eng: {}", 'line 3: found duplicate key "eng"; keep one'),
        ("roles:\n\teng: {}", "line 2: found character '\\t'"),
        ("roles:\n\u00a0\u00a0eng: {}", "non-breaking spaces"),
        ("roles:\n  *: {weight: 2}", "put quotes round a name that starts with *"),
        ("roles:\n  eng/: {}", "role 'eng/' has an empty part"),
        ("roles:\n  eng: {weight: 0}", "roles.eng.weight: should be greater than 0"),
        ("roles:\n  eng: {weight: .nan}", "roles.eng.weight: should be a finite number"),
        ("roles:\n  eng: {weight: true}", "should be a number, not true"),
        ("roles:\n  eng: {limit: {cpus:4}}", "'cpus:4' has no amount"),
        ("roles:\n  eng: {limit: {cpus: 0,5}}", "a comma splits the number before 5"),
        ("roles:\n  eng: {limit: {mem: 4 gigs}}", "use a size such as"),
        ("agent: {resources: {cpus:4}}", "'cpus:4' has no amount"),
        ("fairness: drf", "fairness: should be 'hdrf' or 'mesos', not 'drf'"),
        ("reclaim_grace: 1h30", "is not a duration"),
        ("bind: 0.0.0.0:5050", "with no port"),
        ("{auth: none, bind: 0.0.0.0}", "would let anyone who reaches 0.0.0.0 run commands"),
        ("http_port: 5052", "both 5052"),
        ("principals: {admin: {}}", "admin is built in"),
        ("principals: {../x: {}}", "'../x' is not a name"),
        ("tls: {cert: a.pem}", "tls.key is missing"),
        ("tls: {cert: ~no-such-user/a, key: b}", "there is no user '~no-such-user'"),
        ("a: 1\n---\nb: 2", "line 2: found another document"),
        ("```yaml\nauth: none\n```", "remove the ``` lines"),
        ("- fairness", "should be keys with values"),
        pytest.param("fairness: 0x" + "f" * 5000, "a number is too long", id="0xfff"),
        ("roles: &a {eng: *a}", "nested too deeply"),
        (b"fairness: caf\xe9", "save it as plain YAML in UTF-8"),
    ],
)
def test_a_mistake_is_named_on_one_line(load, typed, message):
    with pytest.raises(Invalid) as refusal:
        load(typed)
    [line] = str(refusal.value).splitlines()
    assert "prorata.yaml: " in line
    assert message in line


def test_what_is_too_large_is_refused(load):
    with pytest.raises(OverLimit, match="MiB"):
        load("#" * (limits.SETTINGS_FILE_BYTES + 1))
    doubling = "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(60))
    with pytest.raises(OverLimit, match="aliases"):
        load("k0: &k0 []\n" + doubling)


BOMBS = {
    "merges": "k0: &k0 {a: 1}\n"
    + "".join(f"k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}\n" for n in range(40)),
    "keys": "k0: &k0 [a]\n" + "".join(f"? &k{n + 1} [*k{n}, *k{n}]\n: 1\n" for n in range(40)),
    "long text": f"fairness: [&a {'x' * 20_000}{', *a' * 1000}]",
}


@pytest.mark.parametrize("typed", BOMBS.values(), ids=BOMBS)
def test_a_small_file_that_stands_for_a_vast_one_is_refused(load, typed):
    with pytest.raises(OverLimit, match=r"line \d+: with its aliases and merges"):
        load(typed)


@pytest.mark.parametrize(
    "typed", ["- " * 5000, "{a: " * 5000, "[" * 5000, "&a {<<: *a}"], ids=range(4)
)
def test_endless_nesting_is_refused(load, typed):
    with pytest.raises(Invalid, match="nested too deeply"):
        load(typed)


def test_resources_read_as_a_mapping_or_as_text(load):
    mapping = load("agent: {resources: {mem: 1GiB, ports: [80-81, 443], slots: {a, b}}}")
    assert mapping.agent.resources == parse_resources("mem:1024;ports:[80-81,443-443];slots:{a,b}")


def test_none_of_a_resource_is_not_the_same_as_not_naming_it(load):
    assert load("agent: {resources: {cpus: 2, gpus: 0}}").agent.withhold == ("gpus",)
    assert load("agent: {resources: 'cpus:0;cpus(eng):2;mem(eng):0'}").agent.withhold == ()


def test_a_number_can_name_a_role(load):
    assert load("roles: {2024: {weight: 2}}").roles["2024"].weight == 2


def test_paths_start_at_the_file(load, tmp_path):
    assert load("tls: {cert: tls/a.pem, key: /b.key}").tls.cert == tmp_path / "tls/a.pem"


def test_moving_to_another_address_keeps_the_check_on_open_access(load):
    assert load("").bound_to("0.0.0.0").bind == "0.0.0.0"
    with pytest.raises(Invalid, match="auth: none"):
        load("auth: none").bound_to("0.0.0.0")


def test_the_example_keeps_nothing_from_a_small_machine():
    example = load_settings(Path(__file__).parents[3] / "prorata.yaml")
    assert example.roles["eng"].weight == 3
    assert not any(role.guarantee for role in example.roles.values())


def test_the_manual_has_every_key():
    manual = (Path(__file__).parents[3] / "docs/settings.md").read_text()
    sections = [Settings, RoleSettings, PrincipalSettings, TlsSettings, AutoscalerSettings]
    keys = [key for section in (*sections, BookingCaps) for key in section.model_fields]
    assert [key for key in keys if not re.search(rf"[`.]{key}[`.]", manual)] == []
