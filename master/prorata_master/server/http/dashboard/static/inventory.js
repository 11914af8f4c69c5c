// The pages that list things: agents with providers and volumes, and frameworks with tasks.

import { h } from "./dom.js";
import { amount, amounts, count, duration, inOrder } from "./format.js";
import { badge, card, empty, meter, table, tags } from "./parts.js";

const METERS = 5;

const listing = (title, page, columns, nothing) =>
  card(title, h("span.aside", count(page.count)), page.count ? table(columns, page.rows, page.count) : empty(nothing));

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
    .map((name) => [name, "gauge", (agent) => meter(name, agent.used[name], agent.total[name])]);
  const labels = (agent) => tags(Object.entries(agent.labels).map((pair) => pair.join("=")));
  const inUse = ({ used, total }) =>
    inOrder(total).map((name) => h("div.named", h("span.muted", name), meter(name, used[name], total[name])));
  return [
    listing("Agents", data.agents, [
      ["Agent", "", (agent) => [h("strong", { title: agent.id }, agent.name), labels(agent)]],
      ["State", "", (agent) => [badge(agent.state), quarantine(agent)]],
      ["Tasks", "number", (agent) => agent.tasks],
      ...meters,
      ["Isolation", "muted", (agent) => [agent.isolation, agent.confinement].filter(Boolean).join(", ")],
    ], "No agent matches."),
    listing("Providers", data.providers, [
      ["Provider", "", (provider) => h("strong", provider.name)],
      ["State", "", (provider) => badge(provider.agents ? "active" : "unavailable")],
      ["Type", "", (provider) => provider.type],
      ["Scope", "", (provider) => provider.scope],
      ["Reached by", "number", (provider) => provider.agents],
      ["In use", "wide", inUse],
    ], "None is set up."),
    listing("Volumes", data.volumes, [
      ["Volume", "", (volume) => [h("strong", volume.id), tags(volume.shared ? ["shared"] : [])]],
      ["State", "", (volume) => badge(volume.available ? "active" : "unavailable")],
      ["Role", "", (volume) => volume.role],
      ["Size", "number", (volume) => amount("disk", volume.size)],
      ["Tasks", "number", (volume) => volume.users],
      ["On", "wide", (volume) => volume.where],
    ], "None has been created."),
  ];
}

export async function tasks(get, { filter = "" }) {
  const data = await get("tasks", { filter });
  return [
    listing("Frameworks", data.frameworks, [
      ["Framework", "", (framework) => h("strong", { title: framework.id }, framework.name)],
      ["State", "", (framework) => badge(framework.connected ? "connected" : "disconnected")],
      ["Owner", "", (framework) => framework.owner],
      ["Offers", "number", (framework) => framework.offers],
      ["Holds", "", (framework) => amounts(framework.used)],
      ["Roles", "wide", (framework) => tags(framework.roles)],
    ], "None is subscribed."),
    listing("Tasks", data.tasks, [
      ["Task", "", (task) => h("code", task.id)],
      ["State", "", (task) => badge(task.state)],
      ["Framework", "", (task) => task.framework],
      ["Role", "", (task) => task.role],
      ["Agent", "", (task) => task.agent],
      ["Holds", "", (task) => [amounts(task.resources), tags(task.revocable ? ["borrowed"] : [])]],
      ["Age", "number", (task) => duration(data.now - task.launched_at)],
      ["", "wide", (task) => h("span.muted", task.message)],
    ], "No task matches."),
  ];
}
