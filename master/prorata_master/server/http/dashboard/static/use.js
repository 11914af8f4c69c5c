// What roles have used over time.

import { colourOf, usageChart } from "./charts.js";
import { card, choice } from "./parts.js";

const WINDOWS = [["900", "15 min"], ["3600", "1 hour"], ["86400", "1 day"]];

export async function useCard(get, { resource = "cpus", seconds = "900" }) {
  const { usage } = await get("overview", { resource, seconds });
  const charted = [...new Set(usage.flatMap((sample) => Object.keys(sample.roles)))].sort();
  const colours = (role) => (role ? colourOf(charted.indexOf(role)) : "var(--faint)");
  return card(`Use of ${resource}`, choice("seconds", WINDOWS, seconds), usageChart(usage, resource, colours));
}
