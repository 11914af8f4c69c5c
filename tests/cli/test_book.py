"""`prorata book` and the SDK under it, against a real master."""

import asyncio
import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from prorata_cli.main import run
from prorata_cli.times import parse_time
from prorata_core.access import AGENT
from prorata_core.errors import Conflict, Invalid
from prorata_core.resources import parse_resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.wire.agent_link_pb2 import Report
from prorata_core.zones import find_zone
from prorata_master.protocol.state.events import AgentReported
from prorata_sdk import Operator
from prorata_sdk.bookings import Booking, Bookings, define, stage

EIGHT_GPUS = ("--role", "ml", "--shape", "gpus:1", "--count", "8", "--duration", "2h")
NINE = "2090-01-31T09:00"


@pytest.fixture
async def book(master, monkeypatch, capsys):
    """Runs `prorata book ...` in Berlin, on a plan of 8 GPUs. Returns the code and the output."""
    info = {
        "hostname": "a1",
        "id": {"value": "a1"},
        "resources": resources_to_wire(parse_resources("gpus:8;mem:8GiB")),
    }
    async with Operator(master.endpoint) as operator:
        await operator.set_role("ml", guarantee="gpus:8", bookable=True)

    async def command(*arguments):
        code = await asyncio.to_thread(run, ["book", *arguments])
        printed = capsys.readouterr()
        return code, printed.out + printed.err

    with master.engine.link() as link, monkeypatch.context() as patch:
        master.engine.submit(AgentReported(link.id, AGENT, Report(register={"agent_info": info})))
        patch.setenv("PRORATA_MASTER", master.endpoint.address)
        patch.setenv("PRORATA_TOKEN", master.endpoint.token)
        patch.setenv("TZ", "Europe/Berlin")
        time.tzset()
        yield command
    time.tzset()


async def test_a_refusal_names_a_start_in_local_time_that_can_be_pasted(book):
    assert await book("create", "train", *EIGHT_GPUS, "--start", NINE) == (
        0,
        "Booked train: 8 x gpus:1 for 2h from 2090-01-31T09:00:00+01:00 to "
        "2090-01-31T11:00:00+01:00\nUse it with: prorata run --booking train -- COMMAND\n",
    )
    code, refusal = await book("create", "eval", *EIGHT_GPUS, "--start", NINE)
    assert (code, refusal.split()[-1]) == (1, "2090-01-31T11:00:00+01:00")
    assert (await book("create", "eval", *EIGHT_GPUS, "--start", refusal.split()[-1]))[0] == 0


async def test_a_command_with_relative_times_can_be_repeated(book, monkeypatch):
    command = ("create", "train", *EIGHT_GPUS, "--deadline", "+5h", "--start")
    first = await book(*command, "+10m")

    class AMinuteLater(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(minutes=1)

    monkeypatch.setattr("prorata_cli.commands.book.datetime", AMinuteLater)
    assert (first[0], await book(*command, "+10m")) == (0, first)
    for different in (("+11m",), ("+10m", "--priority", "1")):
        code, refusal = await book(*command, *different)
        assert (code, "a different booking named train exists" in refusal) == (1, True)


async def test_an_update_changes_only_what_is_given_and_a_default_deadline_follows(book):
    await book("create", "x", *EIGHT_GPUS, "--start", NINE, "--repeat", "weekly", "--priority", "2")
    before = json.loads((await book("show", "x", "--json"))[1])
    after = json.loads((await book("update", "x", "--duration", "3h", "--json"))[1])
    assert before["recurrence"] == {"period": "weekly", "times": 13, "time_zone": "Europe/Berlin"}
    assert {key for key in before if before[key] != after[key]} == {"stages", "deadline", "slots"}
    assert after["deadline"] == "2090-01-31T12:00:00+01:00"
    assert after["slots"][-1]["start"] == "2090-04-25T09:00:00+02:00"


async def test_stages_in_order_are_shown_and_cancelled(book):
    stages = ["--stage", "shape=gpus:2;mem:1GiB, count=4, duration=1h, gang=2"]
    stages += ["--stage", "shape=gpus:1,duration=10m", "--combine", "order-no-gap"]
    assert "mem is best effort" in (await book("create", "x", "--role", "ml", *stages))[1]
    work = "4 x gpus:2;mem:1GiB in gangs of 2 for 1h, then at once 1 x gpus:1 for 10m"
    assert work in (await book("show", "x"))[1]
    assert await book("cancel", "x") == (0, "Cancelled x\n")
    assert "No bookings" in (await book("list"))[1]
    assert json.loads((await book("list", "--all", "--json"))[1])["bookings"][0]["name"] == "x"


async def test_the_list_draws_the_plan(book):
    await book("create", "full", *EIGHT_GPUS)
    await book("create", "half", *EIGHT_GPUS, "--count", "4", "--start", "+241m")
    lines = (await book("list", "--until", "+10h"))[1].splitlines()
    rows = {line.split()[0]: line.split()[1] for line in lines[-3:]}
    assert rows["[gpus]"][:11] + rows["[gpus]"][13:] == "█" * 11 + "·" * 11 + "▄" * 13 + "·" * 23
    assert rows["half"] == "·" * 24 + "━" * 13 + "·" * 23


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (("--role", "ml"), "say what to book"),
        ((*EIGHT_GPUS, "--start", "soon"), "'soon' is not a time"),
        ((*EIGHT_GPUS, "--start", "2030-03-31T02:30"), "the clocks change"),
        ((*EIGHT_GPUS, "--start", "2001-01-01"), "has passed"),
        ((*EIGHT_GPUS, "--count", "-1"), "cannot book -1 tasks"),
        ((*EIGHT_GPUS, "--times", "3"), "add --repeat"),
        ((*EIGHT_GPUS, "--time-zone", "Mars/Olympus"), "no time zone"),
        (("--role", "ml", "--stage", "gpus:1"), "cannot read the stage"),
    ],
)
async def test_bad_options_get_one_line(book, arguments, says):
    code, printed = await book("create", "x", *arguments)
    assert (code, printed.count("\n")) == (1, 1)
    assert says in printed


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (" Now ", "2030-06-01T10:00"),
        ("+1h 30m", "2030-06-01T11:30"),
        ("9:00", "2030-06-02T07:00"),
        ("13:00", "2030-06-01T11:00"),
        ("2030-12-01 09:00", "2030-12-01T08:00"),
        ("2030-12-01t09:00z", "2030-12-01T09:00"),
    ],
)
def test_times_as_they_are_typed(typed, expected):
    parsed = parse_time(typed, datetime(2030, 6, 1, 10, tzinfo=UTC), find_zone("Europe/Berlin"))
    assert parsed == datetime.fromisoformat(expected + "Z")


async def test_the_sdk_books_and_raises_typed_refusals(book, master):
    work = stage("gpus:1", timedelta(hours=2), count=8, gang=8)
    async with Operator(master.endpoint) as operator:
        bookings = Bookings(operator)
        booking = await bookings.create(define("train", work, role="ml"))
        assert (booking.state, booking.task_role) == (Booking.ACTIVE, "ml/train")
        with pytest.raises(Conflict, match="gpus:8 short"):
            await bookings.create(define("eval", work, role="ml"))
    with pytest.raises(Invalid, match="no time zone"):
        define("x", work, role="ml", start=datetime(2030, 1, 1))


async def spans(book, name):
    """Its slots by the local clock."""
    slots = json.loads((await book("show", name, "--json"))[1])["slots"]
    return [f"{slot['start'][8:16]} {slot['end'][8:16]}" for slot in slots]


DAILY = ("--role", "ml", "--shape", "gpus:1", "--count", "8", "--repeat", "daily", "--times", "2")


@pytest.mark.parametrize("with_deadline", [False, True])
@pytest.mark.parametrize(("month", "eve"), [("2090-03", 25), ("2090-10", 28)])
async def test_a_series_may_begin_on_the_night_that_the_clocks_change(
    book, month, eve, with_deadline
):
    night = ["--start", f"{month}-{eve}T20:00", "--duration", "12:00:00"]
    night += ["--deadline", f"{month}-{eve + 1}T08:00"] * with_deadline
    day = ("--start", f"{month}-{eve}T08:00", "--duration", "12h")
    assert (await book("create", "night", *DAILY, *night))[0] == 0
    assert (await book("create", "night", *DAILY, *night))[0] == 0
    assert (await book("create", "day", *DAILY, *day))[0] == 0
    assert (await book("update", "night", "--priority", "1"))[0] == 0
    assert await spans(book, "night") == [f"{d}T20:00 {d + 1}T08:00" for d in (eve, eve + 1)]
    assert await spans(book, "day") == [f"{d}T08:00 {d}T20:00" for d in (eve, eve + 1)]
    assert (await book("update", "night", "--duration", "1h"))[0] == 0
    shown = json.loads((await book("show", "night", "--json"))[1])
    assert shown["deadline"].startswith(f"{month}-{eve}T21:00")


async def test_a_deadline_as_a_time_of_day_is_the_next_after_the_start(book):
    window = ("--start", "2090-01-10T20:00", "--deadline", "08:00", "--duration", "12h")
    assert (await book("create", "night", *DAILY, *window))[0] == 0
    assert await spans(book, "night") == ["10T20:00 11T08:00", "11T20:00 12T08:00"]


@pytest.mark.parametrize("typed", [("--duration", "1:30"), ("--start", "+1:30")])
async def test_two_fields_are_no_duration_beside_times_of_day(book, typed):
    code, refusal = await book("create", "train", *EIGHT_GPUS, *typed)
    assert (code, refusal.split("; ")[-1]) == (1, "write 1h30m or 1m30s\n")
