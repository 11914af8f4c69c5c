// The list of jobs, and the ways in which any page speaks of a job.

import { link } from "./address.js";
import { h } from "./dom.js";
import { amounts, count, duration, moment } from "./format.js";
import { list } from "./list.js";
import { badge, quoting } from "./parts.js";

const STATES = ["Waiting", "Held", "Running", "Stopping", "Scheduled", "Succeeded", "Failed", "Killed"];

export const jobLink = (job) => h("a.job", { href: link("job", { id: job.id }) }, job.id, job.name && h("span.muted", ` ${job.name}`));

export const why = (job) => [quoting(job.reason), job.remedy && h("span.muted", " – ", quoting(job.remedy))];

export const whyAndWhen = (job) => [why(job), job.expected_start && h("div.muted", `Expected to start ${moment(job.expected_start)}`)];

export function jobState(job) {
  if (job.running && job.waiting) return badge(job.state, `${count(job.running)} ${job.state}, ${count(job.waiting)} waiting`);
  if (job.held_by && !job.running) return badge("waiting", "held");
  return badge(job.state, job.state === "failed" ? `failed (${job.exit_code})` : job.state);
}

export const size = (job) => (job.replicas > 1 ? `${count(job.replicas)} × ` : "") + amounts(job.resources);
export const elapsed = (item, now) => duration((item.ended_at || now) - (item.started_at || item.submitted_at));

export async function jobs(get, parameters, { now, viewer }) {
  return [
    await list(parameters, {
      title: "Jobs",
      aside: !viewer.operator && h("span.aside", "Yours and your teams'"),
      noun: "job",
      hint: "id, name, command, role or owner",
      load: (query) => get("jobs", query),
      key: (job) => job.id,
      filters: [
        { name: "state", label: "State", tabs: STATES.map((state) => [state.toLowerCase(), state]) },
        { name: "role", label: "Role" },
        { name: "owner", label: "Owner" },
      ],
      columns: [
        { title: "Job", sort: "-id", kind: "id", cell: (job) => jobLink({ id: job.id }) },
        { title: "Name", sort: "name", kind: "name", cell: (job) => job.name && h("a.plain", { href: link("job", { id: job.id }), tabindex: -1 }, job.name) },
        { title: "State", sort: "state", cell: jobState },
        { title: "Role", sort: "role", kind: "name", cell: (job) => job.role },
        { title: "Owner", sort: "owner", cell: (job) => job.owner },
        { title: "Priority", sort: "-priority", kind: "number", cell: (job) => job.priority !== 0 && job.priority },
        { title: "Size", sort: "-replicas", cell: size },
        { title: "Time", sort: "-time", kind: "number", cell: (job) => elapsed(job, now) },
        { title: "Command", kind: "wide", cell: (job) => [h("code.clip", job.command), job.reason && h("div.reason", quoting(job.reason))] },
      ],
      footnote: ({ history }) => h("div", `Ended jobs are kept up to ${count(history)} replicas in all, and then the oldest go.`),
      nothing: [`There are no jobs${viewer.operator ? "" : " that you may see"}. Submit one with `, h("code", "prorata run"), "."],
    }),
  ];
}
