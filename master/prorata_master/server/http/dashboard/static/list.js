// A list that the server searches, filters, sorts and pages. Its other half is ../lists.py.

import { go, here } from "./address.js";
import { h } from "./dom.js";
import { count, nouns, plural } from "./format.js";
import { card, empty, table } from "./parts.js";

const ROWS = 50;
const TYPING_MS = 200;

const typing = new WeakMap();

/**
 * The card of one list. Its state is in the address, under `prefix` if the page has several.
 *
 * - `load(query)` fetches what `lists.page_of` answers.
 * - `columns` are as for `table`, or a function from the answer to them. One with a `sort` can be
 *   sorted by, and a minus sign before that makes the first click put the largest first.
 * - `filters` are `{name, label}` for the server's facets. With `tabs`, pairs of a value and its
 *   label, one is a row of links and not a menu.
 * - `nothing` is what to say if there is no item at all, and `footnote(answer)` follows the count.
 * - `draw(rows)` takes the place of the table.
 * - An `incomplete` list awaits news from agents, so its being empty means nothing.
 */
export async function list(parameters, { title, noun, load, columns, key, filters = [], prefix = "", limit = ROWS, hint, nothing, aside, footnote, incomplete, draw }) {
  const named = (changes) => Object.fromEntries(Object.entries(changes).map(([name, value]) => [prefix + name, value]));
  const value = (name) => parameters[prefix + name] ?? "";
  const narrowing = ["q", ...filters.map((filter) => filter.name)];
  const query = Object.fromEntries([...narrowing, "sort", "offset"].map((name) => [name, value(name)]));
  const data = await load({ ...query, limit });

  const state = { value, changed: (changes) => named({ offset: "", ...changes }) };
  const narrowed = narrowing.some(value);
  const clear = h("a", { href: here(state.changed(Object.fromEntries(narrowing.map((name) => [name, ""])))) }, "Show all");
  const shown = (typeof columns === "function" ? columns(data) : columns).map((column) => sortable(column, data.sort, state));
  const tools = h(
    "div.tools",
    searchBox(`Search ${nouns(noun)}`, hint, state),
    filters.map((filter) => (filter.tabs ? tabs : menu)(filter, data.facets[filter.name], state)),
    sortMenu(shown, data.sort, state),
  );
  if (!data.matches && incomplete) return card(title, aside, narrowed && tools, empty("Not known until the agents are back."));
  if (!data.total && !narrowed) return card(title, aside, empty(nothing ?? `There are no ${nouns(noun)}.`));
  if (!data.matches) return card(title, aside, tools, empty(`No ${noun} matches. `, clear));
  const foot = h("div.more", h("span", extent(data, noun, narrowed && clear), footnote?.(data)), pager(data, limit, state));
  return card(title, aside, tools, draw?.(data.rows) ?? table(shown, data.rows, key), foot);
}

function searchBox(label, hint, { value, changed }) {
  const oninput = ({ target }) => {
    const q = target.value;
    clearTimeout(typing.get(target));
    typing.set(target, setTimeout(() => target.isConnected && go(changed({ q }), { replace: true }), TYPING_MS));
  };
  return h("input", { type: "search", value: value("q"), maxlength: 500, spellcheck: "false", autocapitalize: "off", "aria-label": label, placeholder: hint ? `Search ${hint}` : label, oninput });
}

function tabs({ name, label, tabs: choices }, facet, { value, changed }) {
  const counts = new Map(facet.counts);
  const tab = (choice, words, n) =>
    h("a", { href: here(changed({ [name]: choice })), "data-key": choice, "aria-current": choice === value(name) && "true" }, words, n !== undefined && h("span.count", ` ${count(n)}`));
  const offered = choices.filter(([choice]) => counts.has(choice) || choice === value(name));
  return h("div.choice", { role: "group", "aria-label": label }, tab("", "All"), offered.map(([choice, words]) => tab(choice, words, counts.get(choice) ?? 0)));
}

function menu({ name, label }, facet, { value, changed }) {
  const counts = new Map(facet.counts);
  if (value(name) && !counts.has(value(name))) counts.set(value(name), facet.omitted ? undefined : 0);
  const option = ([choice, n]) =>
    h("option", { value: choice, "data-key": choice, selected: choice === value(name) }, n === undefined ? choice : `${choice} (${count(n)})`);
  return h(
    `select.filter.${value(name) && "set"}`,
    { "aria-label": label, onchange: ({ target }) => go(changed({ [name]: target.value })) },
    h("option", { value: "" }, `Any ${label.toLowerCase()}`),
    [...counts].map(option),
    facet.omitted > 0 && h("option", { disabled: true }, `${count(facet.omitted)} more: search for them`),
  );
}

const reversed = (sort) => (sort.startsWith("-") ? sort.slice(1) : `-${sort}`);

function sortable(column, sorted, { changed }) {
  if (!column.sort) return column;
  const current = [column.sort, reversed(column.sort)].includes(sorted);
  const heading = h("a.sort", { href: here(changed({ sort: current ? reversed(sorted) : column.sort })) }, column.title);
  return { ...column, heading, sorted: current && (sorted.startsWith("-") ? "descending" : "ascending") };
}

/** A phone shows no headings to click. */
function sortMenu(columns, sorted, { changed }) {
  const options = columns
    .filter((column) => column.sort)
    .flatMap(({ title, sort }) => [sort, reversed(sort)].map((value) => h("option", { value, selected: value === sorted }, `${title} ${value.startsWith("-") ? "↓" : "↑"}`)));
  return h("select.narrow", { "aria-label": "Sort by", onchange: ({ target }) => go(changed({ sort: target.value })) }, h("option", { value: "" }, "Usual order"), options);
}

function extent({ rows, offset, matches, total }, noun, clear) {
  const part = rows.length < matches ? `${count(offset + 1)}–${count(offset + rows.length)} of ` : "";
  return [part + plural(matches, noun), clear && [` found among ${count(total)}. `, clear]];
}

/** A button that leads nowhere stays where it is, or the focus would be lost on the last page. */
function pager({ offset, matches }, limit, { changed }) {
  if (matches <= limit && !offset) return null;
  const last = Math.floor((matches - 1) / limit) * limit;
  const steps = { First: 0, Previous: Math.max(0, offset - limit), Next: offset + limit < matches ? offset + limit : offset, Last: last };
  const step = ([label, to]) => h("a", { href: here(changed({ offset: to || "" })), "aria-disabled": to === offset && "true" }, label);
  return h("div.pager", Object.entries(steps).map(step));
}
