// The Usage page: the ledger's totals by role and by owner, as `prorata usage` prints them.

import { here } from "./address.js";
import { dateName, firstOfMonth, monthName, timeOfDay } from "./calendar.js";
import { h } from "./dom.js";
import { amount, count, inOrder, percent } from "./format.js";
import { list } from "./list.js";
import { bar, card, choice } from "./parts.js";
import { scope, stillReading, trail, useCard } from "./use.js";

const DAY = 86400;
const ROWS = 20;
const SIZED = ["mem", "disk"];

const periods = (now) =>
  new Map([
    ["day", ["1 day", { seconds: DAY }]],
    ["week", ["7 days", { seconds: 7 * DAY }]],
    ["this-month", [monthName(now), { since: firstOfMonth(now) }]],
    ["last-month", [monthName(firstOfMonth(now, -1)), { since: firstOfMonth(now, -1), until: firstOfMonth(now) }]],
    ["all", ["All time", {}]],
  ]);

const unit = (resource) => (SIZED.includes(resource) ? `${resource} GiB-hours` : `${resource.replace(/^([cg])pus$/, (_, first) => `${first.toUpperCase()}PU`)}-hours`);

function hours(resource, value = 0) {
  const scaled = SIZED.includes(resource) ? value / 1024 : value;
  if (!scaled) return h("span.faint", "–");
  return scaled < 0.01 ? "< 0.01" : count(scaled < 100 ? scaled : Math.round(scaled));
}

export async function usage(get, parameters, status) {
  const { under = "", owner = "", resource = "cpus" } = parameters;
  const offered = periods(status.now);
  const period = offered.has(parameters.period) ? parameters.period : "week";
  const query = { ...offered.get(period)[1], role: under, owner };
  const [chart, byRole, byOwner] = await Promise.all([
    useCard(get, { seconds: "604800", ...parameters }, status),
    totals(get, parameters, "role", query, resource),
    totals(get, parameters, "owner", query, resource),
  ]);
  const { whole, until } = byRole.data;
  const tile = (name) =>
    h(
      "a.tile",
      { href: here({ resource: name }), "aria-current": name === resource && "true", "data-key": name },
      h("span.caption", unit(name)),
      h("span.figure", hours(name, whole.hours[name])),
      h("span.note", `${percent((whole.borrowed_hours[name] ?? 0) / whole.hours[name] || 0)} borrowed`),
    );
  const choices = [...offered].map(([value, [label]]) => [value, label]);
  return [
    chart,
    card(
      "Totals",
      choice("period", choices, period, { role_offset: "", owner_offset: "" }),
      under && trail(under),
      h(
        "p.scope",
        scope(status.viewer),
        until && ` Counted up to ${dateName(until)}, ${timeOfDay(until)}.`,
        owner && [" Narrowed to ", h("strong", owner), ". ", h("a", { href: here({ owner: "" }) }, "All owners")],
      ),
      whole?.attempts > 0 && h("div.tiles", inOrder(whole.hours).map(tile)),
    ),
    byRole.card,
    byOwner.card,
  ];
}

async function totals(get, parameters, by, query, resource) {
  const [title, prefix] = [`By ${by}`, `${by}_`];
  let data;
  const load = async (listing) => {
    data = await get("usage", { ...listing, ...query, by, resource });
    return data.reading ? { rows: [], total: 0, matches: 0, sort: "", facets: {} } : data;
  };
  const columns = ({ whole = { hours: {} } }) => [
    { title: by === "role" ? "Role" : "Owner", sort: "name", cell: ({ name }) => h("a", { href: here({ [by === "role" ? "under" : "owner"]: name }) }, name) },
    { title: `Part of all ${unit(resource)}`, kind: "wide", cell: (row) => part(row.hours[resource] ?? 0, whole.hours[resource]) },
    ...inOrder(whole.hours)
      .filter((name) => ["cpus", "gpus", "mem", resource].includes(name))
      .map((name) => ({ title: unit(name), kind: "number", sort: `-hours.${name}`, cell: (row) => hours(name, row.hours[name]) })),
    { title: "Borrowed", kind: "number", cell: (row) => (row.borrowed_hours[resource] ? percent(row.borrowed_hours[resource] / row.hours[resource]) : h("span.faint", "–")) },
    { title: "CPU-hours used", kind: "number", sort: "-cpu_hours_used", cell: (row) => hours("cpus", row.cpu_hours_used) },
    { title: "Peak memory", kind: "number", cell: (row) => (row.peak_memory_bytes ? amount("mem", row.peak_memory_bytes / 2 ** 20) : h("span.faint", "–")) },
    { title: "Attempts", kind: "number", sort: "-attempts", cell: (row) => count(row.attempts) },
  ];
  const aside = by === "role" && h("span.aside", "A role's row leaves out the roles below it");
  const drawn = await list(parameters, { title, noun: by, prefix, limit: ROWS, load, columns, key: (row) => row.name, aside, nothing: "Nothing ran in this time." });
  return { data, card: data.reading ? card(title, null, stillReading(data)) : drawn };
}

const part = (value, whole) => h("div.part", bar(value, whole), h("span", percent(value / whole || 0)));
