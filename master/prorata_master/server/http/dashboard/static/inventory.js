// The pages that list things: agents with providers and volumes, and frameworks with tasks.

import { h } from "./dom.js";
import { amount, amounts, count, duration, inOrder } from "./format.js";
import { list } from "./list.js";
import { badge, card, empty, meter, table, tags } from "./parts.js";

const METERS = 5;

const listing = (title, page, columns, nothing) =>
  card(title, h("span.aside", count(page.count)), page.count ? table(columns, page.rows) : empty(nothing));

/** One that is for everyone comes first, and says all. */
const quarantine = ({ quarantines }) =>
  quarantines
    .slice(0, quarantines[0]?.owner ? undefined : 1)
    .map(({ owner, reason, suspected }) =>
      h("div.muted", owner && !suspected ? `quarantined for ${owner}: ${reason}` : reason),
    );

export async function agents(get, { filter = "" }) {
  const data = await get("agents", { filter });
  const resources = inOrder(Object.assign({}, ...data.agents.rows.map((agent) => agent.total)));
  const meters = resources
    .slice(0, METERS)
    .map((name) => ({ title: name, kind: "gauge", cell: (agent) => meter(name, agent.used[name], agent.total[name]) }));
  const labels = (agent) => tags(Object.entries(agent.labels).map((pair) => pair.join("=")));
  const inUse = ({ used, total }) =>
    inOrder(total).map((name) => h("div.named", h("span.muted", name), meter(name, used[name], total[name])));
  return [
    listing("Agents", data.agents, [
      { title: "Agent", cell: (agent) => [h("strong", { title: agent.id }, agent.name), labels(agent)] },
      { title: "State", cell: (agent) => [badge(agent.state), quarantine(agent)] },
      { title: "Tasks", kind: "number", cell: (agent) => agent.tasks },
      ...meters,
      { title: "Isolation", kind: "muted", cell: (agent) => [agent.isolation, agent.confinement].filter(Boolean).join(", ") },
    ], "No agent matches."),
    listing("Providers", data.providers, [
      { title: "Provider", cell: (provider) => h("strong", provider.name) },
      { title: "State", cell: (provider) => badge(provider.agents ? "active" : "unavailable") },
      { title: "Type", cell: (provider) => provider.type },
      { title: "Scope", cell: (provider) => provider.scope },
      { title: "Reached by", kind: "number", cell: (provider) => provider.agents },
      { title: "In use", kind: "wide", cell: inUse },
    ], "None is set up."),
    listing("Volumes", data.volumes, [
      { title: "Volume", cell: (volume) => [h("strong", volume.id), tags(volume.shared ? ["shared"] : [])] },
      { title: "State", cell: (volume) => badge(volume.available ? "active" : "unavailable") },
      { title: "Role", cell: (volume) => volume.role },
      { title: "Size", kind: "number", cell: (volume) => amount("disk", volume.size) },
      { title: "Tasks", kind: "number", cell: (volume) => volume.users },
      { title: "On", kind: "wide", cell: (volume) => volume.where },
    ], "None has been created."),
  ];
}

export async function tasks(get, parameters) {
  const data = await get("tasks");
  return [
    listing("Frameworks", data.frameworks, [
      { title: "Framework", cell: (framework) => h("strong", { title: framework.id }, framework.name) },
      { title: "State", cell: (framework) => badge(framework.connected ? "connected" : "disconnected") },
      { title: "Owner", cell: (framework) => framework.owner },
      { title: "Offers", kind: "number", cell: (framework) => framework.offers },
      { title: "Holds", cell: (framework) => amounts(framework.used) },
      { title: "Roles", kind: "wide", cell: (framework) => tags(framework.roles) },
    ], "None is subscribed."),
    await list(parameters, { title: "Tasks", noun: "task", load: async (query) => (await get("tasks", query)).tasks, columns: [
      { title: "Task", cell: (task) => h("code", task.id) },
      { title: "State", cell: (task) => badge(task.state) },
      { title: "Framework", cell: (task) => task.framework },
      { title: "Role", cell: (task) => task.role },
      { title: "Agent", cell: (task) => task.agent },
      { title: "Holds", cell: (task) => [amounts(task.resources), tags(task.revocable ? ["borrowed"] : [])] },
      { title: "Age", kind: "number", cell: (task) => duration(data.now - task.launched_at) },
      { title: "", kind: "wide", cell: (task) => h("span.muted", task.message) },
    ] }),
  ];
}
