// The first page: the cluster, the role tree, usage over time, bookings, and who is waiting.

import { colourOf, timeline, usageChart } from "./charts.js";
import { h } from "./dom.js";
import { amount, amounts, count, duration, inOrder, percent, plural, zone } from "./format.js";
import { jobLink, why } from "./jobs.js";
import { along, bar, card, choice, empty, here, table, tags } from "./parts.js";

const WINDOWS = [["900", "15 min"], ["3600", "1 hour"], ["86400", "1 day"]];
const TILES = 6;
const WAITING_ROWS = 5;

export async function overview(get, { resource = "cpus", seconds = "900", filter = "" }) {
  const [data, waiting] = await Promise.all([
    get("overview", { resource, seconds, filter }),
    whoWaits(get).catch((error) => ({ error })),
  ]);
  const charted = [...new Set(data.usage.flatMap((sample) => Object.keys(sample.roles)))].sort();
  const colours = (role) => (role && charted.includes(role) ? colourOf(charted.indexOf(role)) : "var(--faint)");
  return [
    ...warnings(data).map((words) => h("p.banner", words)),
    h("div.tiles", inOrder(data.total).slice(0, TILES).map((name) => tile(data, name, resource)), census(data)),
    card(`Roles, by ${resource}`, key(), roleTree(data, resource, colours)),
    h(
      "div.pair",
      card(`Use of ${resource}`, choice("seconds", WINDOWS, seconds), usageChart(data.usage, resource, colours)),
      card("Bookings", h("span.aside", zone()), bookings(data)),
    ),
    card("Waiting jobs", waitingCount(waiting), waitingJobs(waiting)),
  ];
}

/** Jobs that run some of their replicas may be waiting with the rest. */
async function whoWaits(get) {
  const [page, running] = await Promise.all(["waiting", "running"].map((state) => get("jobs", { state })));
  const jobs = [...page.jobs, ...running.jobs.filter((job) => job.waiting)];
  return { ...page, jobs: jobs.sort((a, b) => b.id - a.id) };
}

function warnings(data) {
  return [
    ...data.problems.map((problem) => `Unhealthy: ${problem}.`),
    data.recovering && "The master has restarted, and is waiting for its agents.",
    Object.keys(data.shortfall).length && `Guarantees exceed the cluster by ${amounts(data.shortfall)}.`,
  ].filter(Boolean);
}

function tile(data, name, chosen) {
  const held = data.required_headroom[name];
  return h(
    "a.tile",
    { href: here({ resource: name }), "aria-current": name === chosen },
    h("span.caption", name),
    h("span.figure", amount(name, data.used[name]), h("small", ` of ${amount(name, data.total[name])}`)),
    bar(data.used[name], data.total[name]),
    h("span.note", held ? `${amount(name, held)} owed to guarantees` : `${percent(data.used[name] / data.total[name])} in use`),
  );
}

const census = (data) =>
  h(
    "div.tile",
    h("span.caption", "tasks"),
    h("span.figure", count(data.tasks), h("small", ` on ${plural(data.agents, "agent")}`)),
    h("span.note", plural(data.frameworks, "framework"), data.agents_away > 0 && `, ${plural(data.agents_away, "agent")} away`),
  );

const key = () =>
  h("div.legend", ["guarantee", "due", "limit"].map((name) => h("span", h(`i.mark.${name}`), name === "due" ? "fair share" : name)));

function roleTree(data, resource, colours) {
  const total = data.total[resource] ?? 0;
  const stated = (value) => (value === undefined ? h("span.faint", "–") : amount(resource, value));
  const mark = (name, value) =>
    value !== undefined && h(`i.mark.${name}`, { style: { left: along(value, total) } });
  const usage = (row) =>
    h(
      "div",
      { style: colours(row.role) === colours("") ? { "--fill": "var(--muted)" } : { "--fill": colours(row.role) } },
      bar(
        row.allocated[resource] ?? 0,
        total,
        mark("guarantee", row.guarantee[resource]),
        mark("due", row.due ? row.due * total : undefined),
        mark("limit", row.limit[resource]),
      ),
    );
  if (!data.roles.count) return empty("No role has settings or work yet.");
  return table(
    [
      ["Role", "role", roleName],
      ["Weight", "number", (row) => count(row.weight)],
      ["", "wide", usage],
      ["Holds", "number", (row) => amount(resource, row.allocated[resource])],
      ["Guarantee", "number", (row) => stated(row.guarantee[resource])],
      ["Limit", "number", (row) => stated(row.limit[resource])],
      ["Dominant share", "number", (row) => percent(row.share)],
      ["Fair share", "number", (row) => (row.due ? percent(row.due) : stated(undefined))],
    ],
    data.roles.rows,
    data.roles.count,
  );
}

function roleName(row) {
  const parts = row.role.split("/");
  const name = parts.at(-1) === ".unbooked" ? h("em.muted", "unbooked") : parts.at(-1);
  return h(
    parts.length > 1 ? "span.branch" : "strong",
    { title: row.role, style: { "--depth": parts.length - 1 } },
    name,
    tags(row.bookable ? ["bookable"] : []),
  );
}

function bookings(data) {
  if (!data.plans.length) return empty("No role is bookable. Give one a guarantee, and ", h("code", "bookable: true"), ".");
  const capacities = data.plans.map((plan) => `${plan.role} can book ${amounts(plan.capacity) || "nothing yet"}`);
  const later = data.more_bookings ? `; ${plural(data.more_bookings, "later booking")} not drawn` : "";
  return [
    data.bookings.length ? timeline(data.bookings, data.now) : empty("Nothing is booked."),
    h("p.more", capacities.join("; ") + later),
  ];
}

const waitingCount = ({ counts }) =>
  counts?.waiting > 0 && h("a.aside", { href: "#/jobs?state=waiting" }, `${plural(counts.waiting, "job")} yet to start`);

function waitingJobs({ error, jobs, now }) {
  if (error) return empty(error.message);
  if (!jobs.length) return empty("Nobody is waiting.");
  return table(
    [
      ["Job", "", jobLink],
      ["Role", "", (job) => job.role],
      ["Replicas", "number", (job) => (job.running ? `${count(job.waiting)} of ${count(job.replicas)}` : count(job.waiting))],
      ["Each needs", "", (job) => amounts(job.resources)],
      ["For", "number", (job) => duration(now - job.submitted_at)],
      ["Why", "wide", why],
    ],
    jobs.slice(0, WAITING_ROWS),
  );
}
