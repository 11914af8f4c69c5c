// Days and times in the viewer's zone. A day is 23 to 25 hours long, so days are never counted in seconds.

import { h } from "./dom.js";
import { clock, duration } from "./format.js";
import { along } from "./parts.js";

const DAY = 86400;
const STEPS = [120, 300, 600, 1800, 3600, 10800, 21600, 43200, DAY, 2 * DAY, 7 * DAY];
const MOST_TICKS = 8;

const dateOf = (time) => new Date(time * 1000);
const secondsOf = (date) => date.getTime() / 1000;

/** The time that the clocks show `seconds` into the day that is `days` from that of `time`. */
export function midnight(time, days = 0, seconds = 0) {
  const date = dateOf(time);
  return secondsOf(new Date(date.getFullYear(), date.getMonth(), date.getDate() + days, 0, 0, seconds));
}

export const monday = (time) => midnight(time, -((dateOf(time).getDay() + 6) % 7));

export function firstOfMonth(time, months = 0) {
  const date = dateOf(time);
  return secondsOf(new Date(date.getFullYear(), date.getMonth() + months, 1));
}

/** As in the address, and in a field for a date. */
export function isoDay(time) {
  const date = dateOf(time);
  return [date.getFullYear(), date.getMonth() + 1, date.getDate()].map((part) => String(part).padStart(2, "0")).join("-");
}

export const readDay = (text) => secondsOf(new Date(`${text}T00:00`));

const formatter = (fields) => {
  const { format } = new Intl.DateTimeFormat("en", { hourCycle: "h23", ...fields });
  return (time) => format(dateOf(time));
};
export const weekday = formatter({ weekday: "short" });
export const dayName = formatter({ weekday: "short", month: "short", day: "numeric" });
export const dateName = formatter({ weekday: "short", month: "short", day: "numeric", year: "numeric" });
export const monthName = formatter({ month: "long", year: "numeric" });
const plainTime = formatter({ hour: "2-digit", minute: "2-digit" });
const zonedTime = formatter({ hour: "2-digit", minute: "2-digit", timeZoneName: "short" });

/** By how many seconds the day of `time` is longer than others. */
export const clockChange = (time) => midnight(time, 1) - midnight(time) - DAY;

/** On a day when the clocks change, a time alone could mean two things. */
export const timeOfDay = (time) => (clockChange(time) ? zonedTime : plainTime)(time).replace(" ", "\u00a0");

export const length = (seconds) => duration(seconds).replace(/\u00a00\w$/, "");

/** The end has its day only if it is more than a day away. */
export const hours = ({ start, end }) => `${timeOfDay(start)}–${end > midnight(start, 2) || end - start > DAY + 3600 ? `${dayName(end)} ` : ""}${timeOfDay(end)}`;

export function when(span, now) {
  const thisYear = dateOf(span.start).getFullYear() === dateOf(now).getFullYear();
  return `${(thisYear ? dayName : dateName)(span.start)}, ${hours(span)}`;
}

/** The master writes times in UTC. */
export const inLocalTime = (message) =>
  message.replace(/\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ/g, (text) => {
    const time = secondsOf(new Date(text));
    return `${dayName(time)}, ${timeOfDay(time)}`;
  });

/** Round times between two others, each with its label. */
export function ticks(start, end) {
  const step = STEPS.find((seconds) => (end - start) / seconds <= MOST_TICKS + 0.5) ?? STEPS.at(-1);
  const times = new Set();
  for (let day = midnight(start); day < end; day = midnight(day, Math.ceil(step / DAY))) {
    // Steps of an hour or less are counted in seconds, so an hour that comes twice has its ticks twice.
    if (step <= 3600) for (let time = day; time < midnight(day, 1); time += step) times.add(time);
    else for (let seconds = 0; seconds < DAY; seconds += step) times.add(midnight(day, 0, seconds));
  }
  const label = (time) => (step === DAY ? `${weekday(time)} ${dateOf(time).getDate()}` : clock(time, step));
  return [...times].filter((time) => start <= time && time < end).map((time) => ({ time, label: label(time) }));
}

export const timeAxis = (start, end) =>
  h(
    "div.ticks",
    { "aria-hidden": "true" },
    ticks(start, end)
      // A label at the very end would be cut off.
      .filter(({ time }) => (end - time) / (end - start) > 0.07)
      .map(({ time, label }) => h("span", { style: { left: along(time - start, end - start) } }, label)),
  );
