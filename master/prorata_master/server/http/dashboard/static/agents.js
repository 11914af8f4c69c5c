// Agents, with their providers and volumes.

import { nodeActions } from "./actions.js";
import { link } from "./address.js";
import { h } from "./dom.js";
import { amount, count, inOrder } from "./format.js";
import { list } from "./list.js";
import { badge, meter, tags } from "./parts.js";

const GAUGED = ["cpus", "gpus", "mem", "disk"];
const STATE = { name: "state", label: "State" };
const MINOR_ROWS = 10;

/** One that is for everyone comes first, and says all. */
export const quarantine = ({ quarantines }) =>
  quarantines
    .slice(0, quarantines[0]?.owner ? undefined : 1)
    .map(({ owner, reason, suspected }) => h("div.reason", owner && !suspected ? `quarantined for ${owner}: ${reason}` : reason));

const meters = ({ used, total }, names) => names.map((name) => h("div.named", h("span.muted", name), meter(name, used[name], total[name])));

function agentColumns({ rows }, status) {
  // Of an agent that the master still awaits, only the size is known.
  const known = (cell) => (agent) => agent.state !== "recovering" && cell(agent);
  const gauges = GAUGED.filter((name) => rows.some((agent) => agent.total[name]));
  const others = (agent) => inOrder(agent.total).filter((name) => !GAUGED.includes(name));
  const labels = (agent) => tags(Object.entries(agent.labels).map((pair) => pair.join("=")));
  return [
    { title: "Agent", sort: "name", kind: "name", cell: (agent) => [h("strong", { title: agent.id }, agent.name), labels(agent)] },
    { title: "State", sort: "state", kind: "name", cell: (agent) => [badge(agent.state), quarantine(agent)] },
    { title: "Tasks", sort: "-tasks", kind: "number", cell: known((agent) => h("a", { href: link("tasks", { node: agent.name }) }, count(agent.tasks))) },
    ...gauges.map((name) => ({ title: name, sort: `-${name}`, kind: "gauge", cell: known((agent) => meter(name, agent.used[name], agent.total[name])) })),
    rows.some((agent) => others(agent).length) && { title: "Other", cell: known((agent) => meters(agent, others(agent))) },
    { title: "Isolation", kind: "muted", cell: (agent) => agent.isolation },
    status.viewer.operator && { title: "", kind: "number", cell: known((agent) => nodeActions(agent, status)) },
  ].filter(Boolean);
}

export const agents = (get, parameters, status) =>
  Promise.all([
    list(parameters, {
      title: "Agents",
      noun: "agent",
      hint: "name, label, address or id",
      load: (query) => get("agents", query),
      key: (agent) => agent.id,
      filters: [STATE],
      columns: (data) => agentColumns(data, status),
      nothing: "No agent has joined.",
    }),
    list(parameters, {
      title: "Providers",
      noun: "provider",
      prefix: "providers.",
      limit: MINOR_ROWS,
      load: (query) => get("providers", query),
      key: (provider) => `${provider.name} ${provider.scope}`,
      filters: [STATE, { name: "type", label: "Type" }],
      columns: [
        { title: "Provider", sort: "name", cell: (provider) => h("strong", provider.name) },
        { title: "State", sort: "state", cell: (provider) => availability(provider, status) },
        { title: "Type", sort: "type", cell: (provider) => provider.type },
        { title: "Scope", cell: (provider) => provider.scope },
        { title: "Reached by", sort: "-agents", kind: "number", cell: (provider) => provider.agents },
        { title: "In use", kind: "wide", cell: (provider) => meters(provider, inOrder(provider.total)) },
      ],
      incomplete: status.recovering,
      nothing: "None is set up.",
    }),
    list(parameters, {
      title: "Volumes",
      noun: "volume",
      prefix: "volumes.",
      limit: MINOR_ROWS,
      load: (query) => get("volumes", query),
      key: (volume) => `${volume.id} ${volume.where}`,
      filters: [STATE, { name: "role", label: "Role" }],
      columns: [
        { title: "Volume", sort: "id", cell: (volume) => [h("strong", volume.id), tags(volume.shared ? ["shared"] : [])] },
        { title: "State", sort: "state", cell: (volume) => availability(volume, status) },
        { title: "Role", sort: "role", cell: (volume) => volume.role },
        { title: "Size", sort: "-size", kind: "number", cell: (volume) => amount("disk", volume.size) },
        { title: "Tasks", sort: "-users", kind: "number", cell: (volume) => volume.users },
        { title: "On", kind: "wide", cell: (volume) => volume.where },
      ],
      nothing: "None has been created.",
    }),
  ]);

const availability = ({ state }, { recovering }) => badge(recovering && state === "unavailable" ? "recovering" : state);
