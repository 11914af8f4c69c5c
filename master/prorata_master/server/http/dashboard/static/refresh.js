// When the page is drawn again.

const PAUSE_MS = 2000;
const LONGEST_PAUSE_MS = 30_000;

let draw;
let timer;
let latest = 0;

/** Draw the page now, and then every so often. */
export async function refresh() {
  clearTimeout(timer);
  const mine = ++latest;
  const started = performance.now();
  const outcome = await draw(() => mine === latest);
  if (mine !== latest || outcome === "stop" || document.hidden) return;
  // A large cluster is asked less often, so that watching it never becomes its main load.
  const cost = outcome === "failed" ? 0 : performance.now() - started;
  timer = setTimeout(refresh, Math.min(Math.max(PAUSE_MS, 10 * cost), LONGEST_PAUSE_MS));
}

/** `drawing(isLatest)` may answer "failed", or "stop" if asking again would change nothing. */
export function keepFresh(drawing) {
  draw = drawing;
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
}
