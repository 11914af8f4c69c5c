// What the pages are made of.

import { h } from "./dom.js";
import { amount, count } from "./format.js";

const TONES = {
  good: "active succeeded finished connected",
  busy: "running starting staging",
  warn: "waiting pending stopping killing draining drained deactivated disconnected unreachable",
  bad: "failed node_failed quarantined error lost gone gone_by_operator dropped unavailable",
};

/** A link to this page with some of its parameters changed. */
export function here(changes) {
  const [path, query] = location.hash.split("?");
  const parameters = new URLSearchParams(query);
  for (const [name, value] of Object.entries(changes)) {
    if (value === "") parameters.delete(name);
    else parameters.set(name, value);
  }
  return `${path || "#/"}?${parameters}`;
}

export const card = (title, aside, ...body) =>
  h("section.card", h("div.heading", h("h2", title), aside), body);

export const empty = (...words) => h("p.empty", words);

export function badge(state, label = state) {
  const tone = Object.keys(TONES).find((name) => TONES[name].split(" ").includes(state));
  return h(`span.badge.${tone ?? ""}`, label);
}

export const tags = (words) => words.map((word) => h("span.tag", word));

/** `choices` are pairs of a value and its label. */
export const choice = (parameter, choices, chosen, resets = {}) =>
  h(
    "div.choice",
    choices.map(([value, label]) =>
      h("a", { href: here({ ...resets, [parameter]: value }), "aria-current": value === chosen }, label),
    ),
  );

/** `columns` are triples of a heading, the class of its cells, and what a row puts there. */
export function table(columns, rows, total = rows.length) {
  const head = columns.map(([title, kind]) => h(`th.${kind}`, { scope: "col" }, title));
  const body = rows.map((row) => h("tr", columns.map(([, kind, cell]) => h(`td.${kind}`, [cell(row)]))));
  return [
    h("div.scroll", h("table", h("thead", h("tr", head)), h("tbody", body))),
    total > rows.length && h("p.more", `The first ${count(rows.length)} of ${count(total)}. Filter to find the rest.`),
  ];
}

export const along = (part, whole) => `${(100 * Math.min(1, whole ? part / whole : 0)).toFixed(2)}%`;

export const bar = (used, total, ...marks) =>
  h("div.bar", h("div.fill", { style: { width: along(used, total) } }), marks);

export const meter = (resource, used = 0, total = 0) =>
  total > 0 &&
  h("div.meter", h("span", `${amount(resource, used)} / ${amount(resource, total)}`), bar(used, total));
