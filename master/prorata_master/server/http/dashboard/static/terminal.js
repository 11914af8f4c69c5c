// Output as a terminal would leave it: colours applied, and a progress bar at its last state.

import { h } from "./dom.js";

// A control sequence, a title or link, any other escape, or a control character but the tab.
const CONTROL = /\x1b\[([0-?]*)[ -/]*([@-~]|$)|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b[ -/]*[0-~]?|[\x00-\x08\x0a-\x1f\x7f]/g;
const PLAIN = {};
const WIDEST_JUMP = 200;
/** Past this many, a line is not written over in place, which takes time for each of them. */
const MOST_RUNS = 200;
const EFFECTS = {
  1: { bold: true },
  2: { dim: true },
  3: { italic: true },
  4: { underline: true },
  22: { bold: false, dim: false },
  23: { italic: false },
  24: { underline: false },
  39: { colour: undefined },
  49: { background: undefined },
};

/** The nodes for a `pre`. */
export function terminal(output) {
  const screen = new Screen();
  let at = 0;
  for (const { 0: whole, 1: parameters, 2: command, index } of output.matchAll(CONTROL)) {
    screen.write(output.slice(at, index));
    if (command) screen.obey(command, parameters.split(/[;:]+/).map(Number));
    else screen.move(whole);
    at = index + whole.length;
  }
  screen.write(output.slice(at));
  return nodes(screen.lines);
}

/** A line is `{runs, length}`, and a run is some text in one style. */
class Screen {
  lines = [{ runs: [], length: 0 }];
  row = 0;
  column = 0;
  style = PLAIN;

  write(text) {
    if (!text) return;
    const [line, style] = [this.lines[this.row], this.style];
    const start = line.runs.length > MOST_RUNS ? line.length : Math.min(this.column, line.length + WIDEST_JUMP);
    const end = start + text.length;
    if (start > line.length) line.runs.push({ text: " ".repeat(start - line.length), style: PLAIN });
    if (start >= line.length) line.runs.push({ text, style });
    else line.runs = [...part(line.runs, 0, start), { text, style }, ...part(line.runs, end, Infinity)];
    line.length = Math.max(line.length, end);
    this.column = end;
  }

  move(character) {
    if (character === "\b") this.column = Math.max(0, this.column - 1);
    if (character === "\r" || character === "\n") this.column = 0;
    if (character === "\n") this.lines[++this.row] ??= { runs: [], length: 0 };
  }

  /** Nothing clears the screen: a log is read for what has scrolled away too. */
  obey(command, numbers) {
    const steps = numbers[0] || 1;
    if (command === "m") this.style = restyled(this.style, numbers);
    if ("AF".includes(command)) this.row = Math.max(0, this.row - steps);
    if ("BE".includes(command)) this.row = Math.min(this.lines.length - 1, this.row + steps);
    if ("EF".includes(command)) this.column = 0;
    if (command === "C") this.column = Math.max(this.column, Math.min(this.column + steps, WIDEST_JUMP));
    if (command === "D") this.column = Math.max(0, this.column - steps);
    if (command === "G") this.column = Math.min(steps - 1, WIDEST_JUMP);
    if (command === "K" && numbers[0] !== 1) this.eraseFrom(numbers[0] ? 0 : this.column);
  }

  eraseFrom(column) {
    const line = this.lines[this.row];
    while (line.length > column && line.runs.length) {
      const { text, style } = line.runs.pop();
      line.length -= text.length;
      if (line.length >= column) continue;
      line.runs.push({ text: text.slice(0, column - line.length), style });
      line.length = column;
    }
  }
}

function part(runs, start, end) {
  const kept = [];
  let at = 0;
  for (const { text, style } of runs) {
    const piece = text.slice(Math.max(0, start - at), Math.max(0, end - at));
    if (piece) kept.push({ text: piece, style });
    at += text.length;
  }
  return kept;
}

function restyled(style, codes) {
  for (let i = 0; i < codes.length; i++) {
    const code = codes[i];
    const layer = Math.floor(code / 10) === 4 || code >= 100 ? "background" : "colour";
    if (code === 0) style = PLAIN;
    else if (code in EFFECTS) style = { ...style, ...EFFECTS[code] };
    else if (code === 38 || code === 48) {
      const values = codes.slice(i + 2, i + (codes[i + 1] === 5 ? 3 : 5));
      style = { ...style, [layer]: values.length === 1 ? indexed(values[0]) : `rgb(${values})` };
      i += 1 + values.length;
    } else if ([3, 4, 9, 10].includes(Math.floor(code / 10))) style = { ...style, [layer]: indexed(code % 10) };
  }
  return style;
}

/** Of xterm's 256 colours, the first 16 come from the style sheet. */
function indexed(index) {
  if (index < 16) return `var(--ansi-${index % 8})`;
  if (index >= 232) return `rgb(${Array(3).fill(8 + 10 * (index - 232))})`;
  const levels = [36, 6, 1].map((unit) => Math.floor((index - 16) / unit) % 6);
  return `rgb(${levels.map((level) => level && 55 + 40 * level)})`;
}

function nodes(lines) {
  const merged = [];
  const add = ({ text, style }) => (merged.at(-1)?.style === style ? (merged.at(-1).text += text) : merged.push({ text, style }));
  lines.forEach((line, row) => {
    if (row) add({ text: "\n", style: PLAIN });
    line.runs.forEach(add);
  });
  return merged.map(({ text, style }) => {
    if (style === PLAIN) return text;
    const effects = ["bold", "dim", "italic", "underline"].filter((effect) => style[effect]);
    return h(["span", ...effects].join("."), { style: { "--colour": style.colour ?? "", "--background": style.background ?? "" } }, text);
  });
}
