// Choosing the page from the address, and drawing it.
//
// A page is `async (get, parameters, status) => nodes`. It is run for each refresh, and the
// document is patched to match.

import { route } from "./address.js";
import { agents } from "./agents.js";
import { get, SignInNeeded, Unavailable } from "./api.js";
import { booking, bookings } from "./bookings.js";
import { h, patch } from "./dom.js";
import { sentence } from "./format.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { nodeMap } from "./node_map.js";
import { overview } from "./overview.js";
import { card, empty } from "./parts.js";
import * as pulse from "./pulse.js";
import { keepFresh, refresh } from "./refresh.js";
import { account, redeemLink, signInPage } from "./sign_in.js";
import { tasks } from "./tasks.js";
import { usage } from "./usage.js";

/** One that is `under` another has no tab of its own. */
const PAGES = new Map([
  ["", { title: "Overview", draw: overview }],
  ["jobs", { title: "Jobs", draw: jobs }],
  ["job", { title: "Job", draw: job, under: "jobs" }],
  ["bookings", { title: "Bookings", draw: bookings }],
  ["booking", { title: "Booking", draw: booking, under: "bookings" }],
  ["usage", { title: "Usage", draw: usage }],
  ["map", { title: "Map", draw: nodeMap }],
  ["agents", { title: "Agents", draw: agents }],
  ["tasks", { title: "Tasks", draw: tasks }],
]);
const NO_PAGE = { title: "Not found", draw: () => [empty("There is no such page.")] };

const [main, nav, viewer] = ["main", "nav", "#account"].map((selector) => document.querySelector(selector));

async function draw(isLatest) {
  const { page, parameters } = route();
  pulse.asking();
  try {
    const status = await get("status");
    if (!isLatest()) return;
    // The page may still fail, for want of the queue, and must then not seem to be signed out.
    patch(viewer, account(status));
    main.querySelector(".sign-in")?.remove();
    pulse.drawing();
    const nodes = await drawPage(PAGES.get(page) ?? NO_PAGE, parameters, status);
    if (!isLatest()) return;
    patch(main, nodes);
    pulse.answered(status);
  } catch (error) {
    if (!isLatest()) return;
    if (error instanceof SignInNeeded) {
      patch(main, [signInPage(error)]);
      patch(viewer, account(null));
      pulse.signedOut();
      return "stop";
    }
    pulse.lost(error.message);
    return "failed";
  }
}

/** A refusal, as of a job that does not exist, is an answer: it takes the page's place. */
async function drawPage(page, parameters, status) {
  try {
    return await page.draw(get, parameters, status);
  } catch (error) {
    if (error instanceof SignInNeeded || error instanceof Unavailable) throw error;
    if (error.constructor !== Error) reportError(error);
    const back = h("a", { href: `#/${page.under ?? route().page}` }, "Start again");
    return [card(page.title, null, empty(sentence(error.message), " ", back))];
  }
}

let shown;

async function navigate() {
  await redeemLink();
  const { page, parameters } = route();
  const { title, under = page } = PAGES.get(page) ?? NO_PAGE;
  const tabs = [...PAGES].filter(([, each]) => each.under === undefined);
  patch(nav, tabs.map(([name, each]) => h("a", { href: `#/${name}`, "aria-current": name === under && "page" }, each.title)));
  const subject = [title, parameters.id].filter(Boolean).join(" ");
  document.title = `${subject} · prorata`;
  if (subject !== shown) {
    // The link that was followed is about to go, and the focus must not fall back to the top.
    if (main.contains(document.activeElement)) main.focus({ preventScroll: true });
    main.replaceChildren();
  }
  shown = subject;
  await refresh();
}

document.querySelector("#skip").addEventListener("click", () => main.focus());
document.addEventListener("keydown", (event) => {
  const search = main.querySelector("input[type=search]");
  const typing = event.target.closest("input, select, textarea, dialog");
  if (event.key !== "/" || event.ctrlKey || event.metaKey || typing || !search) return;
  event.preventDefault();
  search.focus();
  search.select();
});
window.addEventListener("hashchange", navigate);
keepFresh(draw);
navigate();
