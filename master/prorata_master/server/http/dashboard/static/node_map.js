// The map of the nodes: a tile for each, and in it a cell for each GPU.

import { nodeActions } from "./actions.js";
import { here, link } from "./address.js";
import { h } from "./dom.js";
import { amount, amounts, count, plural } from "./format.js";
import { list } from "./list.js";
import { along, badge } from "./parts.js";

const TILES = 240;
const MOST_CELLS = 32;
const USES = new Map([
  ["firm", ["in use", "Held by tasks"]],
  ["borrowed", ["borrowed", "Held by tasks that can be preempted"]],
  ["free", ["free", "With CPU and memory beside them"]],
  ["stranded", ["stranded", "Idle, with too little CPU or memory beside them"]],
  ["out", ["out of service", "On nodes that take no work, or are away"]],
]);

export async function nodeMap(get, parameters, status) {
  let data;
  const offered = [...USES].filter(([use]) => ["free", "stranded", parameters.gpus].includes(use));
  const nodes = await list(parameters, {
    title: "Nodes",
    noun: "node",
    hint: "name or state",
    limit: TILES,
    load: async (query) => (data = await get("node-map", query)),
    filters: [{ name: "gpus", label: "GPUs", tabs: offered.map(([use, [label]]) => [use, `Nodes with ${label} GPUs`]) }],
    columns: [{ title: "Name", sort: "name" }, { title: "Free GPUs", sort: "-free" }, { title: "Stranded GPUs", sort: "-stranded" }],
    draw: (rows) => h("ul.map", rows.map((node) => tile(node, status))),
    nothing: "No node has joined.",
  });
  nodes.classList.add("nodes");
  const figure = ([use, [label, meaning]]) =>
    h(
      "a.tile",
      { href: here({ gpus: parameters.gpus === use ? "" : use, offset: "" }), "aria-current": parameters.gpus === use && "true" },
      h("span.caption", h(`i.swatch.gpus-${use}`), ` GPUs ${label}`),
      h("span.figure", count(data.gpus[use]), use === "free" && data.most_free > 0 && [" ", h("small", `at most ${count(data.most_free)} on one node`)]),
      h("span.note", meaning),
    );
  return [Object.values(data.gpus).some(Boolean) && h("div.tiles", [...USES].map(figure)), nodes];
}

function tile(node, status) {
  const gpus = node.total.gpus ?? 0;
  const uses = [...USES].filter(([use]) => node.gpus[use] > 0);
  const left = (name) => node.total[name] > 0 && `${amount(name, node.free[name])} of ${amount(name, node.total[name])} ${name}`;
  const cells = h(
    "div.gpus",
    { "aria-hidden": "true", style: { "--cells": gpus <= MOST_CELLS ? Math.ceil(gpus) : 1 } },
    uses.map(([use]) => h(`i.gpus-${use}`, { style: { width: along(node.gpus[use], gpus) } })),
  );
  return h(
    "li",
    { "data-key": node.id },
    h("div.name", h("a", { href: link("agents", { q: node.id }) }, node.name), node.state !== "active" && badge(node.state)),
    gpus > 0 && [cells, h("div", uses.map(([use, [label]]) => `${count(node.gpus[use])} ${label}`).join(", "))],
    h("div.muted", node.known ? `Idle: ${["cpus", "mem"].map(left).filter(Boolean).join(", ") || "nothing"}` : "What it runs is not known."),
    amounts(node.set_aside) && h("div.muted", `Only for bookings and borrowers: ${amounts(node.set_aside)}`),
    h("div.foot", h("a", { href: link("tasks", { node: node.name }) }, node.known ? plural(node.tasks, "task") : "Tasks"), nodeActions(node, status)),
  );
}
