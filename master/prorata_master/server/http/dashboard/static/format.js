// Numbers, sizes and times as people read them.

const SIZED = new Set(["mem", "disk"]);
const FIRST = ["cpus", "gpus", "mem", "disk"];

export const count = (value) => value.toLocaleString("en", { maximumFractionDigits: 2 });
export const percent = (part) => `${Math.round(part * 100)}%`;
export const nouns = (noun) => noun + (noun.endsWith("ch") ? "es" : "s");
export const plural = (n, noun) => `${count(n)} ${n === 1 ? noun : nouns(noun)}`;

export function amount(resource, value = 0) {
  if (!SIZED.has(resource) || !value) return count(value);
  const power = Math.min(3, Math.max(0, Math.floor(Math.log2(value) / 10)));
  const scaled = (value / 1024 ** power).toLocaleString("en", { maximumFractionDigits: 1 });
  return `${scaled}\u00a0${["MiB", "GiB", "TiB", "PiB"][power]}`;
}

export function bytes(size) {
  if (size < 1024) return plural(size, "byte");
  return size < 2 ** 20 ? `${count(Math.round(size / 1024))}\u00a0KiB` : amount("mem", size / 2 ** 20);
}

export function inOrder(amounts) {
  const rank = (name) => (FIRST.includes(name) ? FIRST.indexOf(name) : FIRST.length);
  return Object.keys(amounts).sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));
}

const unit = (name, value) => (value === 1 && /^[cg]pus$/.test(name) ? name.slice(0, -1) : name);

export const amounts = (all) =>
  inOrder(all)
    .map((name) => `${amount(name, all[name])}\u00a0${unit(name, all[name])}`)
    .join(", ");

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return `${Math.floor(whole / 60)}m\u00a0${whole % 60}s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)}h\u00a0${Math.floor(whole / 60) % 60}m`;
  return `${Math.floor(whole / 86400)}d\u00a0${Math.floor(whole / 3600) % 24}h`;
}

/** As precise as an axis with ticks `step` seconds apart needs. */
export function clock(time, step) {
  const fields =
    step >= 86400
      ? { month: "short", day: "numeric" }
      : { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  if (step < 60) fields.second = "2-digit";
  if (step >= 6 * 3600 && step < 86400) fields.weekday = "short";
  return new Date(time * 1000).toLocaleString("en", fields);
}

export const moment = (time) =>
  new Date(time * 1000).toLocaleString("en", { dateStyle: "medium", timeStyle: "long", hourCycle: "h23" });

export const zone = () => Intl.DateTimeFormat().resolvedOptions().timeZone;

/** The master's messages are clauses, as the command line prints them. Some begin with a name. */
export const sentence = (clause) => clause.replace(/^(the|this|it|there|cannot|only|no) /, (word) => word[0].toUpperCase() + word.slice(1)).replace(/[^.]$/, "$&.");
