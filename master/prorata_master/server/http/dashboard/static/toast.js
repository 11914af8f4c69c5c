// A word on what has just been done. Bad news stays until it is dismissed.

import { h } from "./dom.js";

const SHOWN_MS = 6000;

const place = document.body.appendChild(h("div.toasts", { "aria-live": "polite" }));

export function toast(words, { bad = false } = {}) {
  const note = h(`div.toast.${bad ? "bad" : ""}`, h("span", words), bad && h("button", { onclick: () => note.remove() }, "Dismiss"));
  place.replaceChildren(note);
  if (!bad) setTimeout(() => note.remove(), SHOWN_MS);
}
