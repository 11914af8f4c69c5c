// The output of one launch. It follows the end, and holds still while somebody is reading it.

import { go, here, route } from "./address.js";
import { send, SignInNeeded } from "./api.js";
import { h } from "./dom.js";
import { bytes, sentence } from "./format.js";
import { empty } from "./parts.js";
import { refresh } from "./refresh.js";
import { terminal } from "./terminal.js";

const STREAMS = ["stdout", "stderr"];
const LONG_TAIL_BYTES = 1 << 20;

/** What each stream's pane shows now, and what it was asked for. */
const shown = new Map();
const downloads = new Map();

const logOf = (stream) => document.querySelector(`.log[aria-label=${stream}]`);

/** A log is laid out from its end, so it is at zero when it follows. */
function isHeld(stream) {
  const [log, selection] = [logOf(stream), getSelection()];
  return Boolean(log) && (log.scrollTop < -4 || (!selection.isCollapsed && selection.containsNode(log, true)));
}

/** `launch` is `{id, replica, attempt}`. It answers with the tail of each stream. */
export function tails(get, launch, { more }) {
  return Promise.all(
    STREAMS.map(async (stream) => {
      const query = { ...launch, stream, bytes: more ? LONG_TAIL_BYTES : "" };
      const asked = JSON.stringify(query);
      const holds = () => shown.get(stream)?.asked === asked && isHeld(stream);
      const fresh = holds() || (await get("output", query).catch(asProblem));
      if (!holds() && fresh !== true) shown.set(stream, { ...fresh, asked, launch, stream, more });
      return shown.get(stream);
    }),
  );
}

function asProblem(error) {
  if (error instanceof SignInNeeded) throw error;
  return { text: "", size: 0, problems: [error.message] };
}

/** What a program that fails has most often said last. */
export function lastWords([stdout, stderr]) {
  const { stream, text } = stderr.text ? stderr : stdout;
  const line = h("pre", terminal(text.slice(-4000))).textContent.trim().split("\n").at(-1);
  return line && h("div.words", `Last on ${stream}: `, h("code", line.length > 500 ? `${line.slice(0, 500)}…` : line));
}

export function panes(streams, ended) {
  const silent = streams.filter((tail) => !tail.text && !tail.problems.length);
  if (silent.length === streams.length) return empty(ended ? "It wrote nothing." : "Nothing yet.");
  return [
    h("div.pair.panes", streams.filter((tail) => !silent.includes(tail)).map((tail) => pane(tail, ended))),
    silent.map(({ stream }) => h("p.more", `Nothing on ${stream}.`)),
  ];
}

function pane(tail, ended) {
  const { launch, stream, text, size, cut, problems, more } = tail;
  // The page must not turn to a later attempt under somebody who is reading this one.
  const stay = () => route().parameters.attempt || go({ replica: launch.replica, attempt: launch.attempt }, { replace: true });
  const onscroll = () => isHeld(stream) && stay();
  return h(
    "div.pane",
    { "data-key": `${stream} ${launch.replica} ${launch.attempt}` },
    h(
      "div.heading",
      h("strong", stream),
      h("span.aside", cut ? `only the end of ${bytes(size)}` : bytes(size)),
      cut && !more && h("a", { href: here({ more: 1 }) }, "Show more"),
      !ended && isHeld(stream) && h("button", { "data-key": "follow", onclick: () => follow(stream) }, "Paused: follow"),
      size > 0 && h("button", { "data-key": "download", onclick: () => download(tail) }, "Download"),
    ),
    [...problems, downloads.get(tail.asked)].map((problem) => problem && h("p.banner", sentence(problem))),
    text && h("div.log", { role: "region", "aria-label": stream, tabindex: 0, onscroll, onpointerdown: stay }, h("pre", terminal(text))),
  );
}

function follow(stream) {
  getSelection().removeAllRanges();
  logOf(stream).scrollTop = 0;
  logOf(stream).focus();
  refresh();
}

/** A plain link could not carry the sign-in. */
async function download({ launch, stream, asked }) {
  downloads.delete(asked);
  try {
    const response = await send(`download?${new URLSearchParams({ ...launch, stream })}`, { signal: null });
    const href = URL.createObjectURL(await response.blob());
    h("a", { href, download: `job-${launch.id}.replica-${launch.replica}.attempt-${launch.attempt}.${stream}.log` }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    downloads.set(asked, `the download failed: ${error.message}`);
  }
  refresh();
}
