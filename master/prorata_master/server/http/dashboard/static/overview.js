// The first page: the cluster, the role tree, usage over time, bookings, and who is waiting.

import { here } from "./address.js";
import { bookingsCard } from "./bookings.js";
import { h } from "./dom.js";
import { amount, amounts, count, duration, inOrder, percent, plural } from "./format.js";
import { jobLink, why } from "./jobs.js";
import { along, bar, card, empty, table, tags } from "./parts.js";
import { useCard } from "./use.js";

const TILES = 6;
const WAITING_ROWS = 5;

export async function overview(get, parameters, status) {
  const { resource = "cpus" } = parameters;
  const [data, waiting, use, bookings] = await Promise.all([
    get("overview"),
    whoWaits(get).catch((error) => ({ error })),
    useCard(get, parameters, status),
    bookingsCard(get, parameters, status),
  ]);
  return [
    ...warnings(data).map((words) => h("p.banner", words)),
    h("div.tiles", inOrder(data.total).slice(0, TILES).map((name) => tile(data, name, resource)), census(data)),
    card(`Roles, by ${resource}`, key(), roleTree(data, resource)),
    h("div.pair", use, bookings),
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

function roleTree(data, resource) {
  const total = data.total[resource] ?? 0;
  const stated = (value) => (value === undefined ? h("span.faint", "–") : amount(resource, value));
  const mark = (name, value) =>
    value !== undefined && h(`i.mark.${name}`, { style: { left: along(value, total) } });
  const usage = (row) =>
    h(
      "div",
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
      { title: "Role", kind: "role", cell: roleName },
      { title: "Weight", kind: "number", cell: (row) => count(row.weight) },
      { title: "", kind: "wide", cell: usage },
      { title: "Holds", kind: "number", cell: (row) => amount(resource, row.allocated[resource]) },
      { title: "Guarantee", kind: "number", cell: (row) => stated(row.guarantee[resource]) },
      { title: "Limit", kind: "number", cell: (row) => stated(row.limit[resource]) },
      { title: "Dominant share", kind: "number", cell: (row) => percent(row.share) },
      { title: "Fair share", kind: "number", cell: (row) => (row.due ? percent(row.due) : stated(undefined)) },
    ],
    data.roles.rows,
    (row) => row.role,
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

const waitingCount = ({ counts }) =>
  counts?.waiting > 0 && h("a.aside", { href: "#/jobs?state=waiting" }, `${plural(counts.waiting, "job")} yet to start`);

function waitingJobs({ error, jobs, now }) {
  if (error) return empty(error.message);
  if (!jobs.length) return empty("Nobody is waiting.");
  return table(
    [
      { title: "Job", cell: jobLink },
      { title: "Role", cell: (job) => job.role },
      { title: "Replicas", kind: "number", cell: (job) => (job.running ? `${count(job.waiting)} of ${count(job.replicas)}` : count(job.waiting)) },
      { title: "Each needs", cell: (job) => amounts(job.resources) },
      { title: "For", kind: "number", cell: (job) => duration(now - job.submitted_at) },
      { title: "Why", kind: "wide", cell: why },
    ],
    jobs.slice(0, WAITING_ROWS),
  );
}
