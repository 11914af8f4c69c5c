// The plan of bookings.

import { timeline } from "./charts.js";
import { h } from "./dom.js";
import { amounts, plural, zone } from "./format.js";
import { card, empty } from "./parts.js";

export async function bookingsCard(get) {
  return card("Bookings", h("span.aside", zone()), bookings(await get("overview")));
}

function bookings(data) {
  if (!data.plans.length) return empty("No role is bookable. Give one a guarantee, and ", h("code", "bookable: true"), ".");
  const capacities = data.plans.map((plan) => `${plan.role} can book ${amounts(plan.capacity) || "nothing yet"}`);
  const later = data.more_bookings ? `; ${plural(data.more_bookings, "later booking")} not drawn` : "";
  return [
    data.bookings.length ? timeline(data.bookings, data.now) : empty("Nothing is booked."),
    h("p.more", capacities.join("; ") + later),
  ];
}
