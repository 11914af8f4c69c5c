// The plan of bookings: its page, one booking's page, and its card on Overview.

import { bookingActions } from "./actions.js";
import { go, here, link } from "./address.js";
import { bookingLink, notice, reason, repeats, size, states, whereToBook } from "./booking_parts.js";
import { clockChange, dateName, dayName, firstOfMonth, hours, inLocalTime, isoDay, length, midnight, monday, monthName, readDay, ticks, timeAxis, timeOfDay, weekday, when } from "./calendar.js";
import { h, svg } from "./dom.js";
import { amount, amounts, count, plural, zone } from "./format.js";
import { list } from "./list.js";
import { along, badge, card, choice, empty, table } from "./parts.js";

const VIEWS = [["day", "Day"], ["week", "Week"], ["month", "Month"], ["list", "List"]];
const STATES = ["active", "pending", "dropped", "cancelled", "ended"].map((state) => [state, state[0].toUpperCase() + state.slice(1)]);
const FILTERS = [{ name: "role", label: "Role" }, { name: "owner", label: "Owner" }];
const LISTED = { noun: "booking", hint: "name, owner or role", key: (booking) => booking.id };
const CARD_ROWS = 5;

/** For each view that has a date: the days that it shows, its title, and where a step leads. */
const PERIODS = {
  day: (time) => ({ edges: days(midnight(time), 1), title: dateName(time), step: (n) => midnight(time, n) }),
  week: (time) => ({ edges: days(monday(time), 7), title: `${dayName(monday(time))} – ${dateName(midnight(monday(time), 6))}`, step: (n) => midnight(time, 7 * n) }),
  month(time) {
    const [first, last] = [monday(firstOfMonth(time)), midnight(monday(firstOfMonth(time, 1) - 1), 7)];
    return { edges: days(first, Math.round((last - first) / 86400)), title: monthName(time), step: (n) => firstOfMonth(time, n) };
  },
};

const days = (first, n) => Array.from({ length: n + 1 }, (_, index) => midnight(first, index));

export async function bookings(get, parameters, status) {
  const view = VIEWS.some(([name]) => name === parameters.view) ? parameters.view : "week";
  const time = readDay(parameters.date) > 7 * 86400 ? readDay(parameters.date) : status.now;
  const period = PERIODS[view]?.(time);
  const draw = { list: listView, month: monthView }[view] ?? laneView;
  const { data, above, below } = await draw(get, parameters, period, time);
  const views = choice("view", VIEWS, view, { offset: "", state: "" });
  return [
    h(
      "section.card.plan",
      h("div.heading", h("h2", period?.title ?? "All bookings"), h("div.steps", period && steps(period, time), views)),
      whereToBook(data, status.viewer),
      data.plans.length > 0 && [h("p.scope", `Times are in ${zone()}.`, period?.edges.slice(0, -1).map(changeOfClocks)), above],
    ),
    data.plans.length > 0 && below,
  ];
}

function changeOfClocks(day) {
  const change = clockChange(day);
  return change !== 0 && ` The clocks go ${change > 0 ? "back" : "forward"} on ${dayName(day)}, which has ${24 + change / 3600} hours.`;
}

function steps({ step }, time) {
  const to = (date, label, text = label) => h("a.button", { href: here({ date, offset: "" }), "aria-label": label }, text);
  const onchange = ({ target }) => readDay(target.value) > 0 && go({ date: target.value, offset: "" });
  return [
    to(isoDay(step(-1)), "Earlier", "←"),
    to("", "Today"),
    to(isoDay(step(1)), "Later", "→"),
    h("input", { type: "date", value: isoDay(time), "aria-label": "Date", onchange }),
  ];
}

/** A list's card, with the answer that it was drawn from. */
async function listed(get, parameters, extra, options) {
  let data;
  const load = async (query) => (data = await get("bookings", { ...query, ...extra }));
  const below = await list(parameters, { ...LISTED, load, ...options });
  return { data, below };
}

const listView = (get, parameters) =>
  listed(get, parameters, {}, {
    title: "Bookings",
    filters: [{ name: "state", label: "State", tabs: STATES }, ...FILTERS],
    nothing: ["Nothing is booked. ", h("code", "prorata book create"), " books."],
    columns: ({ now }) => [
      { title: "Booking", sort: "name", cell: bookingLink },
      { title: "State", cell: states },
      { title: "Owner", sort: "owner", cell: (booking) => booking.owner },
      { title: "Role", sort: "role", cell: (booking) => booking.role },
      { title: "Amount", cell: ({ span }) => span && size(span) },
      { title: "When", kind: "wide", sort: "when", cell: (booking) => nextTime(booking, now) },
      { title: "", cell: bookingActions },
    ],
  });

const nextTime = (booking, now) => [
  booking.span && h("div", when(booking.span, now), h("span.muted", ` (${length(booking.span.end - booking.span.start)})`)),
  booking.last_end > booking.span?.end && h("div.muted", [repeats(booking), `until ${dateName(booking.last_end)}`].filter(Boolean).join(", ")),
  reason(booking),
];

// A day or a week: a lane for each booking, under how full each plan is.

async function laneView(get, parameters, { edges }) {
  const [start, end] = [edges[0], edges.at(-1)];
  const lines = ticks(start, end).slice(1);
  const place = (time) => along(Math.max(0, time - start), end - start);
  const lane = (now, ...content) =>
    h("div.track", lines.map(({ time }) => h("i.line", { style: { left: place(time) } })), content, start <= now && now < end && h("i.now", { style: { left: place(now) } }));
  const stretch = (span, now) =>
    h(
      `div.span.${tone(span, now)}`,
      { style: { left: place(span.start), width: along(Math.min(span.end, end) - Math.max(span.start, start), end - start) } },
      h("span", { "aria-hidden": "true" }, size(span)),
    );
  const { data, below } = await listed(get, parameters, { edges }, {
    title: "Bookings",
    filters: FILTERS,
    nothing: ["Nothing is booked in this time. ", h("a", { href: here({ view: "list" }) }, "See all bookings")],
    columns: ({ now }) => [
      { title: "Booking", kind: "subject", sort: "name", cell: (booking) => [bookingLink(booking), " ", states(booking), h("div.muted", `${booking.owner}, in ${booking.role}`)] },
      { title: "When", heading: timeAxis(start, end), kind: "wide", cell: (booking) => [lane(now, booking.spans.map((span) => stretch(span, now))), inWords(booking.spans), reason(booking)] },
    ],
  });
  below.classList.add("lanes");
  const fullness = ({ role, resource, capacity, peak, steps: levels }) => {
    const point = (time, level) => `${((1000 * (time - start)) / (end - start)).toFixed(1)},${(100 - (100 * level) / Math.max(capacity, peak)).toFixed(1)}`;
    const points = levels.flatMap(([time, level], index) => [point(time, level), point(levels[index + 1]?.[0] ?? end, level)]);
    const area = svg("polygon", { points: [point(start, 0), ...points, point(end, 0)].join(" ") });
    return [
      h("div", h("strong", role), h("div.muted", `${peak ? `up to ${amount(resource, peak)}` : "none"} of ${amounts({ [resource]: capacity })} booked`)),
      lane(data.now, svg("svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none", "aria-hidden": "true" }, area)),
    ];
  };
  const above = data.loads.length > 0 && [
    h("div.loads", h("div"), timeAxis(start, end), data.loads.map(fullness)),
    data.more_loads > 0 && h("p.more", `${plural(data.more_loads, "more role")} with bookings: choose a role below to see how full it is.`),
  ];
  return { data, above, below };
}

const tone = ({ start, end, dropped }, now) => (dropped ? "dropped" : end <= now ? "past" : start <= now ? "active" : "ahead");

/** Spans that differ only in their day are said once. */
function inWords(spans) {
  const alike = Map.groupBy(spans, (span) => `${hours(span)} (${length(span.end - span.start)}), ${size(span)}${span.dropped ? ", dropped" : ""}`);
  return h("div.words", [...alike].map(([words, some]) => h("span", h("span.muted", dayRange(some.map((span) => span.start))), ` ${words}`)));
}

function dayRange(times) {
  const inARow = times.length > 2 && times.every((time, index) => midnight(time) === midnight(times[0], index));
  if (inARow) return `${dayName(times[0])} to ${dayName(times.at(-1))}, daily`;
  return times.length > 1 ? times.map(weekday).join(", ") : dayName(times[0]);
}

// A month: a calendar, or on a phone the days that have bookings.

async function monthView(get, { role = "" }, { edges }, time) {
  const data = await get("booked-days", { edges, role });
  const chip = (booking, day) => {
    const { span } = booking;
    const times = span.start >= edges[day] ? hours(span) : span.end <= edges[day + 1] ? `until ${timeOfDay(span.end)}` : "all day";
    return h(
      `a.chip.${tone(span, data.now)}`,
      { href: link("booking", { id: booking.id }), "data-key": booking.id },
      h("strong", booking.name),
      span.dropped && " dropped",
      h("span", times),
      h("span.muted", `${booking.owner}, ${size(span)}`),
    );
  };
  const cell = ({ count: n, bookings: some }, day) => {
    const [start, href] = [edges[day], here({ view: "day", date: isoDay(edges[day]) })];
    return h(
      `div.day.${n ? "" : "blank"}.${firstOfMonth(start) === firstOfMonth(time) ? "" : "outside"}`,
      { "data-key": isoDay(start), "aria-current": midnight(data.now) === start && "date" },
      h("a.date", { href }, dayName(start)),
      some.map((booking) => chip(booking, day)),
      n > some.length && h("a.rest", { href }, `and ${count(n - some.length)} more`),
    );
  };
  const above = [
    role && h("p.scope", "Only ", h("strong", role), ". ", h("a", { href: here({ role: "" }) }, "All roles")),
    data.days.some((day) => day.count) ? h("div.month", data.days.map(cell)) : empty("Nothing is booked in this month."),
  ];
  return { data, above };
}

// One booking, with every span that it has.

const COMBINATIONS = { all: "each by itself", any: "the first that fits", order: "in order", order_no_gap: "in order, with no gap" };

export async function booking(get, { id = "" }) {
  const data = await get("booking", { id });
  const stage = ({ shape, count: n, seconds }) => h("div", `${count(n)} × ${amounts(shape)}, for ${length(seconds)}`);
  const facts = [
    ["Owner", data.owner],
    ["Role", data.role],
    ["Tasks", [data.stages.map(stage), data.stages.length > 1 && h("div.muted", COMBINATIONS[data.combination])]],
    data.series && ["Repeats", `${repeats(data)}, by the clock of ${data.series.zone}`],
    ["Priority", count(data.priority)],
    data.notices.length > 0 && ["Latest notice", notice(data.notices.at(-1))],
    data.warnings.length > 0 && ["Warnings", data.warnings.map((warning) => h("div", inLocalTime(warning)))],
  ].filter(Boolean);
  const words = { dropped: "dropped", past: "ended", active: "active", ahead: "pending" };
  const columns = [
    { title: "When", cell: (span) => h("a", { href: link("bookings", { view: "day", date: isoDay(span.start) }) }, when(span, data.now)) },
    { title: "For", cell: (span) => length(span.end - span.start) },
    { title: "State", cell: (span) => badge(words[tone(span, data.now)]) },
    { title: "Amount", cell: size },
    { title: "", kind: "wide", cell: (span) => span.dropped && notice(span.dropped) },
  ];
  return [
    card(["Booking ", data.name], h("div.steps", states(data), bookingActions(data)), h("dl", facts.map(([name, value]) => [h("dt", name), h("dd", [value])]))),
    card("Its times", h("span.aside", `${count(data.spans.length)}, in ${zone()}`), data.spans.length ? table(columns, data.spans, (span) => span.start) : empty("It never began.")),
  ];
}

export async function bookingsCard(get, _, status) {
  const data = await get("bookings", { ahead: "yes", limit: CARD_ROWS });
  const dropped = new Map(data.facets.state.counts).get("dropped");
  const row = (each) =>
    h(
      "li",
      { "data-key": each.id },
      h("div", bookingLink(each), " ", states(each), h("span.muted", ` ${each.owner}, ${size(each.span)}`)),
      h("div", when(each.span, data.now), each.series && h("span.muted", `, ${each.series.period}`)),
      reason(each),
    );
  return card(
    "Bookings",
    h("a.aside", { href: link("bookings") }, "The plan"),
    data.matches > 0 ? h("ul.next", data.rows.map(row)) : data.plans.length > 0 && empty("Nothing is booked ahead."),
    h(
      "p.more",
      data.matches > data.rows.length && h("a", { href: link("bookings", { view: "list" }) }, `The next ${data.rows.length} of ${count(data.matches)}`),
      dropped > 0 && h("a", { href: link("bookings", { view: "list", state: "dropped" }) }, `${count(dropped)} dropped, in whole or in part`),
    ),
    whereToBook(data, status.viewer),
  );
}
