// What every view of the plan says of a booking, and of the roles that can be booked.

import { link } from "./address.js";
import { dayName, inLocalTime, timeOfDay } from "./calendar.js";
import { h } from "./dom.js";
import { amounts, count, sentence } from "./format.js";
import { badge } from "./parts.js";

const NAMED_ROLES = 4;

export const bookingLink = (booking) => h("a.booking", { href: link("booking", { id: booking.id }) }, booking.name);

export const size = (span) => (span.varies ? "up to " : "") + amounts(span.amounts);

export const repeats = ({ series }) => series && `${series.period}, ${count(series.times)} times`;

export const states = ({ state, has_lost, notices }) => [
  badge(state),
  has_lost && state !== "dropped" && [" ", badge("dropped", "partly dropped")],
  notices.at(-1)?.kind === "moved" && [" ", badge("pending", "moved")],
];

export const notice = ({ kind, time, message }) => h(`div.notice.${kind}`, `${dayName(time)}, ${timeOfDay(time)}: ${sentence(inLocalTime(message))}`);

export const reason = ({ notices }) => notices.map(notice);

/** `items` as a sentence's list, with those past the first few one click away. */
function several(items) {
  const joined = (some) => some.map((item, index) => [index > 0 && "; ", item]);
  const rest = items.slice(NAMED_ROLES);
  return [joined(items.slice(0, NAMED_ROLES)), ".", rest.length > 0 && h("details", h("summary", `And ${count(rest.length)} more`), joined(rest), ".")];
}

/** A role that is bookable need not be so for the viewer, even if it is above the viewer's own. */
export function whereToBook({ plans, other_roles }, { name, roles }) {
  if (plans.length) {
    const capacity = (plan) => [h("strong", plan.role), ` (${amounts(plan.capacity) || "nothing yet"})`];
    return h("div.where", "You can book in ", several(plans.map(capacity)));
  }
  if (!other_roles.length) return h("div.where", "No role is bookable. An operator can give one a guarantee, and ", h("code", "bookable: true"), ".");
  const isAbove = (role) => roles.some((own) => own.startsWith(`${role}/`));
  const nearestFirst = other_roles.toSorted((a, b) => isAbove(b) - isAbove(a));
  return h(
    "div.where",
    "Bookable, but not by you: ",
    several(nearestFirst.map((role) => h("strong", role))),
    ` To book in a role or see its plan takes that very role, or one above it, and ${name} has ${roles.join(", ") || "none"}. An operator can grant it.`,
  );
}
