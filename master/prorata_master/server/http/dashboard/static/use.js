// What roles have held over time. No colour is used twice: the smaller roles are drawn as one.

import { here } from "./address.js";
import { dayName, timeAxis, timeOfDay } from "./calendar.js";
import { h, svg } from "./dom.js";
import { amount, count, plural } from "./format.js";
import { card, choice, empty } from "./parts.js";

const WINDOWS = [["900", "15 min"], ["3600", "1 hour"], ["86400", "1 day"], ["604800", "7 days"], ["2592000", "30 days"]];
const [WIDTH, HEIGHT] = [1000, 100];

export const stillReading = ({ read_to }) => empty("Reading the ledger", read_to && `: it has reached ${dayName(read_to)}`, "…");

/** Whose work the ledger shows to a viewer. */
export function scope({ name, operator, lead, roles }) {
  if (operator) return "All work.";
  return lead ? `Only the work of ${name}, and all work in ${roles.join(", ")}.` : `Only the work of ${name}. Leads and operators see more.`;
}

export async function useCard(get, { resource = "cpus", seconds = "900", under = "" }, { viewer }) {
  const data = await get("use", { resource, seconds, under });
  const body = data.reading ? stillReading(data) : data.layers.length ? chart(data, resource, under) : empty(`No ${resource} were held in this time.`);
  return card(`Use of ${resource}`, choice("seconds", WINDOWS, seconds), under && trail(under), !viewer.operator && h("p.scope", scope(viewer)), body);
}

/** The way back up the tree. */
export function trail(role) {
  const parts = role.split("/");
  const step = (part, index) => [" / ", index === parts.length - 1 ? h("strong", part) : h("a", { href: here({ under: parts.slice(0, index + 1).join("/") }) }, part)];
  return h("p.trail", h("a", { href: here({ under: "" }) }, "All roles"), parts.map(step));
}

/** The top of a scale whose half is a round number too. Sizes are round in powers of two. */
function roundUp(value, resource) {
  const base = amount(resource, 1024) === count(1024) ? 10 : 2;
  const power = base ** Math.floor(Math.log(value) / Math.log(base));
  return power * [1, 1.5, 2, 3, 4, 6, 8, 10].find((factor) => factor * power >= value);
}

function chart({ since, until, step, under, layers, others }, resource, chosen) {
  const parts = layers.map((layer, index) => ({ ...layer, colour: `var(--series-${index})` }));
  if (others.count) parts.push({ ...others, colour: "var(--faint)" });
  const sums = parts[0].levels.map((_, index) => parts.reduce((sum, part) => sum + part.levels[index], 0));
  const peak = Math.max(...sums);
  const top = roundUp(Math.max(peak, 0.1), resource);

  const x = (index) => (WIDTH * Math.min(1, (index * step) / (until - since))).toFixed(1);
  const y = (level) => (HEIGHT * (1 - level / top)).toFixed(2);
  const outline = (levels) => levels.flatMap((level, index) => [`${x(index)},${y(level)}`, `${x(index + 1)},${y(level)}`]);
  let floor = sums.map(() => 0);
  const areas = parts.map(({ role, levels, colour }) => {
    const below = outline(floor).reverse();
    floor = floor.map((level, index) => level + levels[index]);
    return svg("polygon", { points: [...outline(floor), ...below].join(" "), style: { fill: colour } }, svg("title", {}, role ?? "others"));
  });

  const name = (role) =>
    role === chosen || (role === under && layers.length > 1)
      ? h("span", role, layers.length > 1 && h("span.muted", " itself"))
      : h("a", { href: here({ under: role }) }, role);
  const average = (mean) => h("span.mean", mean < 0.01 ? "< 0.01" : amount(resource, mean < 10 ? mean : Math.round(mean)));
  const entry = ({ role, mean, colour }) =>
    h("li", { "data-key": role }, colour && h("i.swatch", { style: { background: colour } }), name(role), average(mean));
  const unnamed = others.count - others.largest.length;
  const label = `${resource} held by each role over time, at most ${amount(resource, peak)} together`;
  return [
    h(
      "div.use",
      h("div.levels", [1, 0.5, 0].map((part) => h("span", amount(resource, top * part)))),
      h("div", svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label }, areas), timeAxis(since, until)),
    ),
    h("ul.roles", parts.filter((part) => part.role).map(entry)),
    others.count > 0 &&
      h(
        "details.others",
        h("summary", h("i.swatch", { style: { background: "var(--faint)" } }), plural(others.count, "other role"), average(others.mean)),
        h("ul.roles", others.largest.map(entry)),
        unnamed > 0 && h("p.more", `And ${count(unnamed)} that held less.`),
      ),
    h("p.more", `Figures are averages, up to ${timeOfDay(until)}. Choose a role to see its parts.`),
  ];
}
