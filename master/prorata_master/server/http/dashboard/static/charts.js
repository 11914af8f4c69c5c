// The two drawings over time: what roles have used, and what is booked.

import { h, svg } from "./dom.js";
import { amount, amounts, clock, moment } from "./format.js";
import { along, badge, empty } from "./parts.js";

const STEPS = [10, 30, 60, 120, 300, 600, 1800, 3600, 10800, 21600, 43200, 86400, 604800, 2419200];
const COLOURS = 9;
// A tick in this last part of an axis would have its label cut off.
const LABEL_ROOM = 0.1;

export const colourOf = (index) => `var(--series-${index % COLOURS})`;

/** Round times in the viewer's zone, each with its place from 0% to 100%. */
function timeAxis(start, end) {
  const step = STEPS.find((seconds) => (end - start) / seconds <= 7) ?? (end - start) / 6;
  const offset = new Date().getTimezoneOffset() * 60;
  const ticks = [];
  for (let time = Math.ceil((start - offset) / step) * step + offset; time < end - LABEL_ROOM * (end - start); time += step) {
    ticks.push(h("span", { style: { left: along(time - start, end - start) } }, clock(time, step)));
  }
  return h("div.axis", ticks);
}

export function usageChart(samples, resource, colours) {
  if (samples.length < 2) return empty("The first points appear within ten seconds.");
  const [start, end] = [samples[0].time, samples.at(-1).time];
  const held = (sample) => Object.values(sample.roles).reduce((sum, value) => sum + value, 0);
  const top = Math.max(...samples.map((sample) => Math.max(sample.total, held(sample)))) || 1;
  const point = (sample, value) =>
    `${((1000 * (sample.time - start)) / (end - start)).toFixed(1)},${(100 - (100 * value) / top).toFixed(2)}`;

  const roles = [...new Set(samples.flatMap((sample) => Object.keys(sample.roles)))].sort();
  const floor = samples.map(() => 0);
  const layers = roles.map((role) => {
    const lower = samples.map((sample, i) => point(sample, floor[i])).reverse();
    const upper = samples.map((sample, i) => point(sample, (floor[i] += own(sample.roles, role))));
    return svg(
      "polygon",
      { points: [...upper, ...lower].join(" "), style: { fill: colours(role) } },
      svg("title", {}, role || "others"),
    );
  });
  const capacity = svg("polyline", { points: samples.map((s) => point(s, s.total)).join(" ") });
  const legend = roles.map((role) =>
    h("span", h("i.swatch", { style: { background: colours(role) } }), role || "others"),
  );
  return [
    h(
      "div.plot",
      h("div.scale", [1, 0.5, 0].map((part) => h("span", amount(resource, top * part)))),
      h(
        "div",
        svg("svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none", role: "img", "aria-label": `${resource} held by each role over time` }, layers, capacity),
        timeAxis(start, end),
      ),
    ),
    h("div.legend", legend, h("span", h("i.dash"), "cluster")),
  ];
}

const own = (object, key) => (Object.hasOwn(object, key) ? object[key] : 0);

export function timeline(bookings, now) {
  const last = Math.max(...bookings.flatMap((booking) => booking.bars.map((bar) => bar.end)));
  const end = now + Math.max(60, (last - now) * 1.03);
  const rows = bookings.map((booking) => [
    h(
      "div.label",
      { title: booking.notice || `${booking.role}, booked by ${booking.owner}` },
      h("span.name", booking.name),
      booking.notice && badge("pending", "moved"),
    ),
    h(
      "div.lane",
      booking.bars.map((bar) =>
        h(
          `div.slot.${bar.start <= now ? "active" : ""}`,
          {
            title: `${amounts(bar.amounts)}\n${moment(bar.start)} to ${moment(bar.end)}`,
            style: {
              left: along(Math.max(0, bar.start - now), end - now),
              width: along(bar.end - Math.max(bar.start, now), end - now),
            },
          },
          amounts(bar.amounts),
        ),
      ),
    ),
  ]);
  return h("div.timeline", rows, h("div"), timeAxis(now, end));
}
