// When the page is drawn again.

import { pausing } from "./pulse.js";

const PAUSE_MS = 2000;
const LONGEST_PAUSE_MS = 30_000;

let draw;
let timer;
let latest = 0;
let lastCost = 0;

/** Draw the page now, and then every so often. */
export async function refresh() {
  clearTimeout(timer);
  const mine = ++latest;
  const started = performance.now();
  const outcome = await draw(() => mine === latest);
  if (mine !== latest || outcome === "stop" || document.hidden) return;
  // A large cluster is asked less often, so that watching it never becomes its main load.
  // One slow answer, as from a master that has just woken, does not show it to be large.
  const cost = outcome === "failed" ? 0 : performance.now() - started;
  const pause = Math.min(Math.max(PAUSE_MS, 10 * Math.min(cost, lastCost)), LONGEST_PAUSE_MS);
  lastCost = cost;
  pausing(pause);
  timer = setTimeout(refresh, pause);
}

/** `drawing(isLatest)` may answer "failed", or "stop" if asking again would change nothing. */
export function keepFresh(drawing) {
  draw = drawing;
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
}
