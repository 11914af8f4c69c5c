// The first page: what the cluster has, what is out of service, who waits, and who has what.

import { here, link } from "./address.js";
import { quarantine } from "./agents.js";
import { Unavailable } from "./api.js";
import { bookingsCard } from "./bookings.js";
import { h } from "./dom.js";
import { amount, amounts, count, duration, inOrder, percent, plural, sentence } from "./format.js";
import { jobLink, size, whyAndWhen } from "./jobs.js";
import { badge, bar, card, table } from "./parts.js";
import { rolesCard } from "./roles.js";
import { useCard } from "./use.js";

const WAITING_ROWS = 4;

export async function overview(get, parameters, status) {
  const { resource = "cpus" } = parameters;
  const [data, waiting, roles, use, bookings] = await Promise.all([
    get("summary"),
    ...[waitingCard, rolesCard, useCard, bookingsCard].map((draw) => draw(get, parameters, status)),
  ]);
  return [
    Object.keys(data.shortfall).length > 0 && h("p.banner", `Guarantees exceed the cluster by ${amounts(data.shortfall)}.`),
    h("div.tiles", inOrder(data.total).map((name) => tile(data, name, resource)), census(data)),
    data.out_of_service.count > 0 && outages(data.out_of_service, status),
    waiting,
    h("div.pair", use, bookings),
    roles,
  ];
}

function tile(data, name, chosen) {
  const [owed, out] = [data.required_headroom[name], data.out_of_service.total[name]];
  const notes = [owed && !data.recovering && `${amount(name, owed)} owed to guarantees`, out && `${amount(name, out)} out of service`].filter(Boolean);
  return h(
    "a.tile",
    { href: here({ resource: name }), "data-key": name, "aria-current": name === chosen && "true" },
    h("span.caption", name),
    h("span.figure", amount(name, data.used[name]), " ", h("small", `of ${amount(name, data.total[name])}`)),
    bar(data.used[name], data.total[name]),
    h("span.note", data.recovering ? "of the agents that are back" : notes.join(", ") || `${percent(data.used[name] / data.total[name])} in use`),
  );
}

const census = (data) =>
  h(
    "a.tile",
    { href: link("tasks") },
    h("span.caption", "tasks"),
    data.recovering && !data.agents ? h("span.figure.muted", "Not yet known") : h("span.figure", count(data.tasks), " ", h("small", `on ${plural(data.agents, "agent")}`)),
    h("span.note", data.recovering ? "more agents are awaited" : plural(data.frameworks, "framework")),
  );

function outages({ count: all, total, rows }, { now, viewer: { operator } }) {
  const cost = ({ cost: { tasks, run_seconds: seconds, at, at_least: atLeast }, name }) => [
    "The drain stopped ",
    h("a", { href: link("tasks", { node: name, q: "draining" }) }, `${atLeast ? "at least " : ""}${plural(tasks, "task")}`),
    `${operator ? "" : " of yours or your teams'"} ${duration(now - at)} ago, after ${duration(seconds)} of running${tasks > 1 ? " in all" : ""}.`,
  ];
  const dropped = ({ bookings, at }) => [
    " Without it, ",
    h("a", { href: link("bookings", { view: "list", state: "dropped" }) }, plural(bookings, "booking")),
    ` lost room ${duration(now - at)} ago.`,
  ];
  const left = ({ tasks, state }) => tasks > 0 && ` ${plural(tasks, "task")} ${state === "draining" ? "yet to stop" : "still on it"}.`;
  const columns = [
    { title: "Agent", kind: "name", cell: (agent) => h("a", { href: link("agents", { q: agent.id }) }, agent.name) },
    { title: "State", cell: (agent) => badge(agent.state) },
    { title: "Size", cell: (agent) => amounts(agent.total) },
    { title: "Cost", kind: "wide", cell: (agent) => [agent.cost && cost(agent), agent.dropped && dropped(agent.dropped), left(agent), quarantine(agent)] },
  ];
  const words = `${rows.length < all ? `${rows.length} of ` : ""}${plural(all, "agent")}${all > 1 ? `, which have ${amounts(total)}` : ""}`;
  return card("Out of service", h("a.aside", { href: link("agents", { state: "out of service" }) }, words), table(columns, rows, (agent) => agent.id));
}

/** The rest of the page is true without the queue. */
async function waitingCard(get, _, { now, viewer }) {
  const title = "Waiting jobs";
  const data = await get("jobs", { state: "waiting", sort: "id", limit: WAITING_ROWS }).catch((error) => {
    if (!(error instanceof Unavailable)) throw error;
    return { error };
  });
  if (data.error) return card(title, h("span.aside", sentence(data.error.message)));
  if (!data.matches) return card(title, h("span.aside", viewer.operator ? "None" : "None of yours or your teams'"));
  const columns = [
    { title: "Job", kind: "name", cell: jobLink },
    { title: "Role", kind: "name", cell: (job) => job.role },
    { title: "Waiting", cell: (job) => (job.running ? `${count(job.waiting)} of ${size(job)}` : size(job)) },
    { title: "Submitted", kind: "number", cell: (job) => `${duration(now - job.submitted_at)} ago` },
    { title: "Why", kind: "wide", cell: whyAndWhen },
  ];
  const words = data.rows.length < data.matches ? `The oldest ${data.rows.length} of ${count(data.matches)}: see all` : plural(data.matches, "job");
  return card(title, h("a.aside", { href: link("jobs", { state: "waiting", sort: "id" }) }, words), table(columns, data.rows, (job) => job.id));
}
