// The list of jobs, and one job with its output.

import { here } from "./address.js";
import { h } from "./dom.js";
import { amounts, count, duration, moment } from "./format.js";
import { badge, card, choice, empty, table, tags } from "./parts.js";

const GROUPS = {
  "": ["All", ["waiting", "running", "stopping", "scheduled", "succeeded", "failed", "killed"]],
  waiting: ["Waiting", ["waiting"]],
  running: ["Running", ["running", "stopping"]],
  succeeded: ["Succeeded", ["succeeded"]],
  failed: ["Failed or killed", ["failed", "killed"]],
};

export const jobLink = (job) =>
  h("a.job", { href: `#/job?${new URLSearchParams({ id: job.id })}` }, job.id, job.name && h("span.muted", ` ${job.name}`));

export const why = (job) => [
  job.reason,
  job.expected_start && `; expected to start ${moment(job.expected_start)}`,
  job.remedy && h("span.muted", ` – ${job.remedy}`),
];

function status(job) {
  if (job.running && job.waiting) return badge(job.state, `${count(job.running)} ${job.state}, ${count(job.waiting)} waiting`);
  return badge(job.state, job.exit_code ? `${job.state} (${job.exit_code})` : job.state);
}

const size = (job) => (job.replicas > 1 ? `${job.replicas} × ` : "") + amounts(job.resources);
const elapsed = (item, now) => duration((item.ended_at || now) - (item.started_at || item.submitted_at));

export async function jobs(get, { state = "", after = "" }) {
  const page = await get("jobs", after ? { state, after } : { state });
  const groups = Object.entries(GROUPS).map(([value, [label, states]]) => [
    value,
    `${label} ${count(states.reduce((sum, name) => sum + (page.counts[name] ?? 0), 0))}`,
  ]);
  const rows = table(
    [
      { title: "Job", cell: jobLink },
      { title: "State", cell: status },
      { title: "Role", cell: (job) => job.role },
      { title: "Owner", cell: (job) => job.owner },
      { title: "Size", cell: size },
      { title: "Time", kind: "number", cell: (job) => elapsed(job, page.now) },
      { title: "Command", kind: "wide", cell: (job) => [h("code.clip", job.command), job.reason && h("div", why(job))] },
    ],
    page.jobs,
  );
  return [
    card(
      "Jobs",
      choice("state", groups, state, { after: "" }),
      page.jobs.length ? rows : empty("None. Submit one with ", h("code", "prorata run"), "."),
      h("p.more", after && h("a", { href: here({ after: "" }) }, "Newest"), page.next && h("a", { href: here({ after: page.next }) }, "Older")),
    ),
  ];
}

export async function job(get, { id = "", rank = "0", stream = "stdout" }) {
  const data = await get("job", { id, rank });
  const facts = [
    ["Command", h("code", data.command)],
    ["Role", data.role],
    ["Owner", data.owner],
    ["Size", [size(data), tags(data.traits)]],
    ["Submitted", moment(data.submitted_at)],
    data.started_at && ["Time", elapsed(data, data.now)],
    data.reason && ["Why", why(data)],
  ].filter(Boolean);
  const launches = table(
    [
      { title: "Replica", cell: (launch) => h("a", { href: here({ rank: launch.replica }) }, `replica ${launch.replica}`) },
      { title: "Attempt", kind: "number", cell: (launch) => launch.attempt },
      { title: "State", cell: (launch) => badge(launch.state) },
      { title: "Agent", cell: (launch) => launch.agent_id },
      { title: "Time", kind: "number", cell: (launch) => launch.started_at > 0 && elapsed(launch, data.now) },
      { title: "", kind: "wide", cell: (launch) => launch.message },
    ],
    data.launches,
  );
  const output = data.logs[stream === "stderr" ? "stderr" : "stdout"];
  return [
    card(
      [`Job ${data.id}`, data.name && h("span.muted", ` ${data.name}`)],
      status(data),
      h("dl", facts.map(([name, value]) => [h("dt", name), h("dd", [value])])),
    ),
    card(
      data.replicas > 1 ? `Latest output of replica ${rank}` : "Latest output",
      choice("stream", [["stdout", "stdout"], ["stderr", "stderr"]], stream),
      output ? h("div.log", h("pre", output)) : empty(data.log_problem || "Nothing yet."),
    ),
    data.launches.length > 0 && card("Launches", null, launches),
  ];
}
