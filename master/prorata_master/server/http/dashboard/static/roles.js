// The role tree, against guarantee, fair share and limit.

import { go, here, link } from "./address.js";
import { h } from "./dom.js";
import { amount, count, percent, plural } from "./format.js";
import { list } from "./list.js";
import { along, bar, tags } from "./parts.js";

const ROWS = 20;
/** No role has an empty name, so this unfolds none. */
const NONE = ",";

export function rolesCard(get, parameters, { recovering }) {
  const { resource = "cpus", open = "" } = parameters;
  return list(parameters, {
    title: `Roles, by ${resource}`,
    noun: "role",
    prefix: "roles.",
    limit: ROWS,
    load: (query) => get("roles", { ...query, resource, open }),
    key: (row) => row.role,
    filters: [{ name: "kind", label: "Kind" }],
    columns: (data) => columns(data, resource),
    aside: h("div.legend", ["guarantee", "due", "limit"].map((name) => h("span", h(`i.mark.${name}`), name === "due" ? "fair share" : name))),
    footnote: folding,
    incomplete: recovering,
    nothing: "No role has settings or work yet.",
  });
}

function folding({ folded, unfolded }) {
  if (!folded && !unfolded?.length) return null;
  return [folded ? `, and ${count(folded)} folded away. ` : ". ", h("a", { href: here({ open: folded ? "*" : NONE, "roles.offset": "" }) }, folded ? "Unfold all" : "Fold all")];
}

function columns({ resources, unfolded }, resource) {
  const total = resources[resource] ?? 0;
  const stated = (value) => (value === undefined ? h("span.faint", "–") : amount(resource, value));
  const mark = (name, value) => value !== undefined && h(`i.mark.${name}`, { style: { left: along(value, total) } });
  const usage = (row) =>
    bar(row.allocated[resource] ?? 0, total, mark("guarantee", row.guarantee[resource]), mark("due", row.due ? row.due * total : undefined), mark("limit", row.limit[resource]));
  return [
    { title: "Role", sort: "role", kind: "name.role", cell: (row) => path(row, unfolded) },
    { title: "Weight", sort: "-weight", kind: "number", cell: (row) => count(row.weight) },
    { title: "", kind: "wide", cell: usage },
    { title: "Holds", sort: "-holds", kind: "number", cell: (row) => amount(resource, row.allocated[resource]) },
    { title: "Guarantee", sort: "-guarantee", kind: "number", cell: (row) => stated(row.guarantee[resource]) },
    { title: "Limit", sort: "-limit", kind: "number", cell: (row) => stated(row.limit[resource]) },
    { title: "Dominant share", sort: "-share", kind: "number", cell: (row) => percent(row.share) },
    { title: "Fair share", sort: "-due", kind: "number", cell: (row) => (row.due ? percent(row.due) : stated(undefined)) },
  ];
}

/** Without `unfolded` the list is flat. */
function path({ role, below, bookable }, unfolded) {
  const parts = role.split("/");
  const last = parts.pop();
  const name = h("a.plain", { href: link("jobs", { role }) }, h("span.muted", parts.map((part) => `${part}/`)), last === ".unbooked" ? h("em.muted", "unbooked") : h("strong", last));
  if (!unfolded) return [name, tags(bookable ? ["bookable"] : [])];
  const isOpen = unfolded.includes(role);
  const toggled = isOpen ? unfolded.filter((each) => each !== role) : [...unfolded, role];
  const onclick = () => go({ open: toggled.join(",") + NONE }, { replace: true });
  return h(
    "div.branch",
    { style: { "--depth": parts.length } },
    below ? h("button.fold", { "aria-expanded": String(isOpen), "aria-label": `${plural(below, "role")} below ${role}`, onclick }) : h("span.fold"),
    h("span", name, below > 0 && !isOpen && h("span.count", ` +${count(below)}`), tags(bookable ? ["bookable"] : [])),
  );
}
