// What the pages are made of.

import { here } from "./address.js";
import { h } from "./dom.js";
import { amount } from "./format.js";

const TONES = {
  good: "active succeeded finished connected",
  busy: "running starting staging",
  warn: "waiting pending stopping killing draining drained deactivated disconnected unreachable recovering",
  bad: "failed node_failed quarantined error lost gone gone_by_operator dropped unavailable",
};

export const card = (title, aside, ...body) =>
  h("section.card", { "data-key": typeof title === "string" && title }, h("div.heading", h("h2", title), aside), body);

export const empty = (...words) => h("p.empty", words);

export function badge(state, label = state) {
  const tone = Object.keys(TONES).find((name) => TONES[name].split(" ").includes(state));
  return h(`span.badge.${tone ?? ""}`, label);
}

/** The master's messages put commands between backticks. */
export const quoting = (message) => message?.split(/`([^`]+)`/).map((piece, index) => (index % 2 ? h("code", piece) : piece));

export const tags = (words) => words.map((word) => h("span.tag", word));

/** `choices` are pairs of a value and its label. */
export const choice = (parameter, choices, chosen, resets = {}) =>
  h(
    "div.choice",
    choices.map(([value, label]) =>
      h("a", { href: here({ ...resets, [parameter]: value }), "aria-current": value === chosen && "true" }, label),
    ),
  );

/**
 * A column is `{title, cell, kind}`: its heading, what a row puts there, and the class of its cells.
 * `key(row)` names a row, so that it keeps its focus and selection as others come and go.
 */
export function table(columns, rows, key) {
  const head = ({ title, heading = title, kind = "", sorted }) => h(`th.${kind}`, { scope: "col", "aria-sort": sorted }, heading);
  // A name may be of any length, so it wraps rather than pushes the other columns away.
  const fitted = (kind, content) => (kind.startsWith("name") && content ? h("div.fit", [content]) : content);
  const line = (row) =>
    h("tr", { "data-key": key?.(row) }, columns.map(({ title, kind = "", cell }) => h(`td.${kind}`, { "data-title": title }, [fitted(kind, cell(row))])));
  return h("div.scroll", h("table", h("thead", h("tr", columns.map(head))), h("tbody", rows.map(line))));
}

export const along = (part, whole) => `${(100 * Math.min(1, whole ? part / whole : 0)).toFixed(2)}%`;

export const bar = (used, total, ...marks) =>
  h("div.bar", h("div.fill", { style: { width: along(used, total) } }), marks);

export const meter = (resource, used = 0, total = 0) =>
  total > 0 &&
  h("div.meter", h("span", `${amount(resource, used)} / ${amount(resource, total)}`), bar(used, total));
