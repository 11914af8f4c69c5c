// Whether what the page shows is the present, and if not, why.

import { h, patch } from "./dom.js";
import { moment, plural, sentence } from "./format.js";

const SLOW_MS = 4000;
/** It is longer than any pause between two refreshes. */
const OLD_SECONDS = 40;

const [main, notices, pulse] = ["main", "#notices", "#pulse"].map((selector) => document.querySelector(selector));
let answeredAt;
let watchdog;
let suspicion;

function show(tone, word, lines = [], stale = false) {
  pulse.className = tone;
  patch(pulse, [word]);
  patch(notices, lines.map((line) => h(`p.banner.${tone}`, { role: "alert" }, line)));
  main.classList.toggle("stale", stale);
}

function settle() {
  clearTimeout(watchdog);
  watchdog = undefined;
}

const asItWas = () => (answeredAt && main.hasChildNodes() ? ` This page is as it was at ${moment(answeredAt)}.` : "");

/** A master that is frozen refuses nothing, so its silence is timed. */
export function asking() {
  // A tab that was hidden, or a laptop that slept, has asked nothing meanwhile.
  if (Date.now() / 1000 - answeredAt > OLD_SECONDS && !main.matches(".stale")) show("warn", "Catching up", [], true);
  suspicion = "The master is not answering.";
  watchdog ??= setTimeout(() => lost(suspicion), SLOW_MS);
}

/** The master has given its status, so what is silent from now on may be the queue. */
export function drawing() {
  suspicion = "This page is slow to come.";
}

export function pausing(milliseconds) {
  if (pulse.className === "good" && milliseconds > 2 * SLOW_MS) patch(pulse, [`Live, every ${Math.round(milliseconds / 1000)} s`]);
}

export function lost(why) {
  settle();
  show("bad", "Not live", [`${sentence(why)}${asItWas()} Trying again.`], true);
}

export function answered(status) {
  settle();
  answeredAt = Date.now() / 1000;
  const problems = status.problems.map((problem) => `Unhealthy: ${problem}.`);
  const awaited = [status.awaited_agents > 0 && plural(status.awaited_agents, "agent"), status.awaits_queue && "the job queue"].filter(Boolean);
  if (awaited.length) {
    const notice = `The master has restarted, and is waiting for ${awaited.join(" and ")}. Tasks go on running; what is shown is incomplete.`;
    show("warn", "Recovering", [notice, ...problems]);
  } else if (problems.length) show("bad", "Unhealthy", problems);
  else show("good", "Live");
}

export function signedOut() {
  settle();
  answeredAt = undefined;
  show("", "");
}
