// The buttons that change things. Each sends what the command of its name would.

import { link } from "./address.js";
import { post, Unavailable } from "./api.js";
import { h } from "./dom.js";
import { plural, sentence } from "./format.js";
import { refresh } from "./refresh.js";
import { toast } from "./toast.js";

const INT32 = 2 ** 31;

const refusal = (error) =>
  sentence(error.message) + (error instanceof Unavailable ? " It is not known whether this was done." : "");

async function finish(words) {
  toast(words);
  await refresh();
  // The button may have gone, with the state that it was for.
  if (document.activeElement === document.body) document.querySelector("main").focus({ preventScroll: true });
}

/** For what can be undone. `act()` does it, and says what it did. */
const atOnce = (act) => () => act().then(finish, (error) => toast(refusal(error), { bad: true }));

/** Ask first. `act` is given the form's values, and a key that stays the same if it is tried again. */
const afterAsking = ({ title, body, verb, danger }, act) => () => {
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const problem = h("p.banner.bad", { role: "alert", hidden: true });
  let busy = false;
  const onsubmit = async (event) => {
    event.preventDefault();
    if (busy) return;
    busy = true;
    try {
      const words = await act(Object.fromEntries(new FormData(event.target)), key);
      dialog.close();
      finish(words);
    } catch (error) {
      if (!dialog.open) toast(refusal(error), { bad: true });
      problem.textContent = refusal(error);
      problem.hidden = busy = false;
    }
  };
  const buttons = [h("button", { type: "button", onclick: () => dialog.close() }, "Back"), h(`button.primary.${danger ? "danger" : ""}`, verb)];
  const form = h("form", { onsubmit }, h("h2", title), body(), problem, h("div.buttons", buttons));
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
};

const button = (label, onclick, { danger = false, key = label } = {}) =>
  h(`button.${danger ? "danger" : ""}`, { type: "button", "data-key": key, onclick }, label);

const option = (name, value, checked, ...words) =>
  h("label.option", h("input", { type: "radio", name, value, checked }), h("span", words));

/** The server has listed in `job.actions` what the viewer may do. */
export function jobActions(job) {
  const subject = `job ${job.id}${job.name ? ` (${job.name})` : ""}`;
  const control = async (action, done, more = {}) => {
    const { changed } = await post("control", { action, selector: { job_ids: [job.id] }, ...more });
    return changed.length ? `Job ${job.id} ${done}.` : `Job ${job.id} was left as it is: it has ended, or was so already.`;
  };
  const killing = {
    title: `Kill ${subject}?`,
    body: () => h("p", `It is ${job.owner}'s. `, job.running > 0 && `${plural(job.running, "running replica")} will be stopped. `, "This cannot be undone."),
    verb: "Kill the job",
    danger: true,
  };
  const reprioritising = {
    title: `Reprioritise ${subject}`,
    body: () => [
      h("label.field", "Priority", h("input", { name: "priority", type: "number", required: true, min: -INT32, max: INT32 - 1, value: job.priority })),
      h("p.muted", "Within its role, the highest goes first."),
    ],
    verb: "Set the priority",
  };
  const rerunning = {
    title: `Rerun ${subject}?`,
    body: () => [
      h("p", "It is submitted again, as a new job."),
      job.replicas > 1 && job.state !== "succeeded" && [option("failed", "", true, "All its replicas"), option("failed", "yes", false, "Only those that did not succeed")],
    ],
    verb: "Submit it again",
  };
  const rerun = async ({ failed }, key) => {
    const { id } = await post("rerun", { job_id: job.id, failed: Boolean(failed), key });
    location.assign(link("job", { id }));
    return `Job ${job.id} was submitted again as job ${id}.`;
  };
  const buttons = {
    hold: () => button("Hold", atOnce(() => control("HOLD", "is held: what runs goes on, and nothing more starts")), { key: "hold" }),
    release: () => button("Release", atOnce(() => control("RELEASE", "is released")), { key: "hold" }),
    reprioritise: () => button("Reprioritise", afterAsking(reprioritising, ({ priority }) => control("UPDATE", `has priority ${priority}`, { priority: Number(priority) }))),
    rerun: () => button("Rerun", afterAsking(rerunning, rerun)),
    kill: () => button("Kill", afterAsking(killing, () => control("KILL", "is being killed")), { danger: true }),
  };
  return job.actions.map((name) => buttons[name]());
}

export function nodeActions(agent, status) {
  if (!status.viewer.operator) return [];
  const call = async (type, done) => {
    await post("operate", { type, [type.toLowerCase()]: { agent_id: { value: agent.id } } });
    return `${agent.name} ${done}.`;
  };
  const draining = {
    title: `Drain ${agent.name}?`,
    body: () => [
      h("p", `It runs ${plural(agent.tasks, "task")}, and takes no more until it is resumed. Bookings on it are moved, or dropped for good if there is no room.`),
      option("how", "finish", true, "Let its tasks finish"),
      option("how", "kill", false, "Kill its tasks, so that they start elsewhere"),
    ],
    verb: "Drain the node",
    danger: true,
  };
  const drain = ({ how }) => (how === "kill" ? call("DRAIN_AGENT", "is being drained") : call("DEACTIVATE_AGENT", "takes no new tasks"));
  const mayDrain = !agent.deactivated || (agent.state === "deactivated" && agent.tasks > 0);
  return [
    mayDrain && agent.state !== "gone" && button("Drain", afterAsking(draining, drain), { danger: true }),
    (agent.deactivated || agent.state === "quarantined") && button("Resume", atOnce(() => call("REACTIVATE_AGENT", "is resumed"))),
  ].filter(Boolean);
}

export function bookingActions(booking) {
  const cancelling = {
    title: `Cancel the booking ${booking.name}?`,
    body: () =>
      h(
        "p",
        `It is ${booking.owner}'s. `,
        booking.series && "The whole series goes. ",
        "Its room is free for others to book at once, and its tasks are killed or go on as borrowers. This cannot be undone.",
      ),
    verb: "Cancel the booking",
    danger: true,
  };
  const cancel = async () => {
    await post("operate", { type: "BOOKINGS", bookings: { type: "CANCEL", name: booking.name } });
    return `The booking ${booking.name} is cancelled.`;
  };
  return booking.may_cancel ? [button("Cancel", afterAsking(cancelling, cancel), { danger: true })] : [];
}
