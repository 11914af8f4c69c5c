// Signing in, choosing the page from the address, and keeping it fresh.

import { h, patch } from "./dom.js";
import { agents, tasks } from "./inventory.js";
import { job, jobs } from "./jobs.js";
import { overview } from "./overview.js";
import { card, here } from "./parts.js";

const PAGES = new Map(Object.entries({ overview, jobs, job, agents, tasks }));
const FILTERS = { overview: "Filter roles", agents: "Filter agents", tasks: "Filter tasks" };
const REFRESH_MS = 2000;

const [main, problem, pulse, filter] = ["main", "#problem", "#pulse", "#filter"].map((selector) =>
  document.querySelector(selector),
);
let timer;
let latestRefresh = 0;

class SignInNeeded extends Error {}

async function call(path, options) {
  // Without credentials, a 401 is ours to handle and the browser shows no dialog of its own.
  const response = await fetch(`/dashboard/api/${path}`, { credentials: "omit", ...options }).catch(() => {
    throw new Error("The master is not answering. Trying again.");
  });
  if (response.ok) return response.json();
  const message = (await response.text()).trim();
  throw response.status === 401 ? new SignInNeeded(message) : new Error(message);
}

function get(name, parameters) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  return call(`${name}?${new URLSearchParams(parameters)}`, { headers });
}

function route() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  return [PAGES.has(path) ? path : "overview", Object.fromEntries(new URLSearchParams(query))];
}

function report(message) {
  problem.hidden = !message;
  problem.textContent = message ?? "";
  pulse.textContent = message ? "Not live" : "Live";
  pulse.className = message ? "bad" : "good";
}

function signInForm() {
  const field = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", "aria-label": "Token", placeholder: "Token" });
  const submit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", field.value.trim());
    refresh();
  };
  return h(
    "div.sign-in",
    card(
      "Sign in",
      null,
      h("p", "Run ", h("code", "prorata dashboard"), " and open the link that it prints, or paste your token."),
      h("form", { onsubmit: submit }, field, h("button", "Sign in")),
    ),
  );
}

async function refresh(notice) {
  clearTimeout(timer);
  const [name, parameters] = route();
  const mine = ++latestRefresh;
  const started = performance.now();
  try {
    const page = await PAGES.get(name)(get, parameters);
    if (mine !== latestRefresh) return;
    patch(main, page.filter(Boolean));
    report(null);
  } catch (error) {
    if (mine !== latestRefresh) return;
    if (error instanceof SignInNeeded) {
      report(notice ?? (sessionStorage.getItem("token") && error.message));
      pulse.textContent = pulse.className = "";
      main.replaceChildren(signInForm());
      return;
    }
    report(error.message);
  }
  // A large cluster is asked less often, so that watching it never becomes its main load.
  const pause = Math.max(REFRESH_MS, 10 * (performance.now() - started));
  if (!document.hidden) timer = setTimeout(refresh, Math.min(pause, 15 * REFRESH_MS));
}

async function redeem(code) {
  history.replaceState(null, "", "#/");
  const { token } = await call("sign-in", { method: "POST", headers: { "X-Sign-In-Code": code } });
  sessionStorage.setItem("token", token);
}

let shown;

async function navigate() {
  const code = location.hash.match(/^#code=([\w-]+)$/)?.[1];
  const notice = code && (await redeem(code).catch((error) => error.message));
  const [name, parameters] = route();
  for (const link of document.querySelectorAll("nav a")) {
    link.toggleAttribute("aria-current", link.dataset.page.split(" ").includes(name));
  }
  filter.hidden = !FILTERS[name];
  filter.placeholder = filter.ariaLabel = FILTERS[name] ?? "";
  filter.value = parameters.filter ?? "";
  if (name !== shown) main.replaceChildren();
  shown = name;
  refresh(notice);
}

filter.addEventListener("input", () => {
  history.replaceState(null, "", here({ filter: filter.value }));
  clearTimeout(timer);
  timer = setTimeout(refresh, 200);
});
document.addEventListener("visibilitychange", () => document.hidden || main.querySelector("form") || refresh());
window.addEventListener("hashchange", navigate);
navigate();
