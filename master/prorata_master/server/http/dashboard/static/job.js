// One job. It opens on the launch that explains most.

import { jobActions } from "./actions.js";
import { go, here, link } from "./address.js";
import { h } from "./dom.js";
import { amount, amounts, bytes, count, duration, moment, percent, plural } from "./format.js";
import { elapsed, jobLink, jobState, size, why } from "./jobs.js";
import { list } from "./list.js";
import { lastWords, panes, tails } from "./output.js";
import { badge, bar, card, empty, quoting, tags } from "./parts.js";

const LAUNCH_ROWS = 20;
const CONDITIONS = { after: "must succeed", after_any: "must end", after_failed: "must fail" };
const SIGNALS = { 130: "SIGINT", 132: "SIGILL", 134: "SIGABRT", 135: "SIGBUS", 136: "SIGFPE", 137: "SIGKILL", 139: "SIGSEGV", 141: "SIGPIPE", 143: "SIGTERM" };

export async function job(get, parameters, { now }) {
  const { id = "", replica = "", attempt = "", task = "" } = parameters;
  let data;
  const launches = await list(parameters, {
    title: "Launches",
    noun: "launch",
    hint: "replica, host or message",
    limit: LAUNCH_ROWS,
    load: async (query) => (data = await get("job", { ...query, id, replica, attempt, task })).launches,
    key: (launch) => launch.task_id,
    filters: [{ name: "state", label: "State" }, { name: "host", label: "Host" }],
    columns: () => launchColumns(data, now),
  });
  const { opened, culprit } = data;
  const streams = data.readable && opened?.attempt > 0 && (await tails(get, { id, replica: opened.replica, attempt: opened.attempt }, parameters));
  if (data.unlisted) launches.append(h("p.more", `${plural(data.unlisted, "earlier launch")} not listed. Give the attempt's number above to read its output.`));
  return [
    h(
      "div.title",
      h("h1", `Job ${data.id}`, data.name && h("span.muted", ` ${data.name}`)),
      jobState(data),
      h("div.actions", jobActions(data)),
    ),
    culprit && failure(data, streams && opened.task_id === culprit.task_id && lastWords(streams)),
    data.reason && !(culprit && data.state === "failed") && h(`p.banner.why.${data.state === "failed" ? "bad" : ""}`, why(data)),
    h("div.pair", card("What it runs", null, facts(whatItRuns(data))), card("When, and with how much", null, facts(timesAndUse(data, now)))),
    opened && output(data, streams),
    data.launches.total > 0 && launches,
  ];
}

const facts = (pairs) => h("dl", pairs.map(([name, value]) => value && [h("dt", { "data-key": name }, name), h("dd", { "data-key": name }, [value])]));

const exitCode = (code) => (code in SIGNALS ? `${code} (${SIGNALS[code]})` : String(code ?? ""));

const launchLink = (launch) => here({ replica: launch.replica, attempt: launch.attempt, task: "" });

function failure({ culprit, failed_replicas: failed, replicas, ended_at: ended, traits }, words) {
  const who = replicas > 1 ? `Replica ${culprit.replica}` : "It";
  const what = culprit.state === "node_failed" ? "could not start" : "failed";
  const which = culprit.attempt > 1 || !ended ? ` in attempt ${culprit.attempt}` : "";
  const others = traits.includes("gang") && !traits.includes("ray") ? `It was the first of ${count(failed)} to fail.` : `${count(failed)} of ${plural(replicas, "replica")} failed.`;
  return h(
    "div.banner.bad.failure",
    h("strong", `${who} ${what} on ${culprit.node}${which}, with exit code ${exitCode(culprit.exit_code)}`, culprit.message ? `: ${culprit.message}` : "."),
    failed > 1 && ` ${others}`,
    words === false ? [" ", h("a", { href: launchLink(culprit), onclick: showOutput }, "Open that launch")] : words,
  );
}

function whatItRuns(job) {
  const placement = [...job.constraints, job.same && `same ${job.same}`, job.spread && `spread over ${job.spread}`].filter(Boolean);
  const dependency = (other) =>
    h("div", other.state === "unknown" ? other.id : [jobLink(other), " ", badge(other.state)], h("span.muted", ` ${CONDITIONS[other.condition]}`));
  const { schedule } = job;
  return [
    ["Command", h("code.command", job.command)],
    ["Image", job.image],
    ["Role", h("a", { href: link("jobs", { role: job.role }) }, job.role)],
    ["Owner", h("a", { href: link("jobs", { owner: job.owner }) }, job.owner)],
    ["Booking", job.booking],
    ["Size", [size(job), tags([...job.traits, job.max_parallel && `${count(job.max_parallel)} at once`, job.borrowed && `${count(job.borrowed)} borrowed`].filter(Boolean))]],
    ["Replicas", job.ranks && `only ${job.ranks.join(", ")}`],
    ["Priority", String(job.priority)],
    ["Constraints", placement.length > 0 && tags(placement)],
    ["Volumes", job.volumes.join(", ")],
    ["Depends on", job.dependencies.length > 0 && job.dependencies.map(dependency)],
    ["Schedule", schedule && [h("code", schedule.cron), ` in ${schedule.time_zone}, ${plural(schedule.runs, "run")} so far`]],
    ["Latest run", schedule?.last_job_ids.length > 0 && schedule.last_job_ids.map((id) => [jobLink({ id }), " "])],
    ["Scheduled by", job.scheduled_by && jobLink({ id: job.scheduled_by })],
    ["Rerun of", job.rerun_of && jobLink({ id: job.rerun_of })],
  ];
}

function timesAndUse(job, now) {
  const { used, resources, time_limit_seconds: limit } = job;
  const against = (words, part, whole) => h("div.meter", h("span", words, whole > 0 && h("span.muted", ` (${percent(part / whole)})`)), whole > 0 && bar(part, whole));
  const [cpus, memory] = [used.cpu_seconds / used.run_seconds, used.peak_memory_bytes / 2 ** 20];
  const soFar = used.running > 0 ? " so far" : "";
  const restarts = job.restarts > 0 && [count(job.restarts), job.restart_reason && h("span.muted", ", the last because ", quoting(job.restart_reason))];
  const unknown = !job.ended_at && job.waiting > 0 && h("span.muted", "not known");
  return [
    ["Submitted", moment(job.submitted_at)],
    [job.started_at ? "Next start" : "Expected start", job.expected_start ? `${moment(job.expected_start)}, in ${duration(job.expected_start - now)}` : unknown],
    ["Started", job.started_at && [moment(job.started_at), h("span.muted", `, after ${duration(job.started_at - job.submitted_at)} in line`)]],
    ["Ended", job.ended_at && moment(job.ended_at)],
    ["Time", job.started_at && [elapsed(job, now), limit && h("span.muted", `, with a limit of ${duration(limit)} an attempt`)]],
    ["Time limit", !job.started_at && limit && duration(limit)],
    ["Retries", job.retries > 0 && `${count(job.retries)} allowed`],
    ["Restarts", restarts],
    ["Asked", !used.launches && !job.schedule && [amounts(resources), !job.ended_at && h("span.muted", "; its use has not been measured yet")]],
    ["CPUs", used.run_seconds > 0 && against(`${cpus < 0.01 ? "Under 0.01" : count(cpus)} used on average${soFar}, of ${count(resources.cpus ?? 0)} asked`, cpus, resources.cpus)],
    ["Memory", memory > 0 && against(`${bytes(used.peak_memory_bytes)} used at the peak${soFar}, of ${amount("mem", resources.mem)} asked`, memory, resources.mem)],
    ["Memory", used.launches > 0 && !memory && [`${amount("mem", resources.mem)} asked`, h("span.muted", "; its use was not measured")]],
    ["Measured", used.launches > 0 && used.launches < job.launches.total && `${count(used.launches)} of ${plural(job.launches.total, "launch")}`],
  ];
}

function output(job, streams) {
  const { opened, attempts, replicas } = job;
  const number = (label, value, min, max, changes) =>
    h("label", `${label} `, h("input", { type: "number", value, min, max, required: true, onchange: ({ target }) => target.reportValidity() && go({ ...changes(target.valueAsNumber), task: "" }) }));
  const picker = h(
    "div.tools.picker",
    opened.state && [badge(opened.state), h("span.muted", `on ${opened.node}`)],
    replicas > 1 && number("Replica", opened.replica, 0, replicas - 1, (replica) => ({ replica, attempt: "" })),
    attempts > 1 && [number("Attempt", opened.attempt, 1, attempts, (attempt) => ({ replica: opened.replica, attempt })), h("span.muted", `of ${count(attempts)}`)],
  );
  const nothing = job.readable ? "This replica has not been launched." : `Only ${job.owner} and operators may read this job's output.`;
  return card("Output", picker, streams ? panes(streams, !opened.state || opened.ended_at) : empty(nothing));
}

const showOutput = () => document.querySelector("[data-key=Output]").scrollIntoView({ block: "nearest" });

function launchColumns({ opened }, now) {
  const replica = (launch) =>
    h("a", { href: launchLink(launch), onclick: showOutput, "aria-current": launch.task_id === opened?.task_id && "true" }, `replica ${launch.replica}`);
  return [
    { title: "Replica", sort: "replica", cell: replica },
    { title: "Attempt", sort: "attempt", kind: "number", cell: (launch) => launch.attempt },
    { title: "State", sort: "state", cell: (launch) => [badge(launch.state), launch.healthy === false && tags(["unhealthy"])] },
    { title: "Exit code", sort: "-exit", kind: "number", cell: (launch) => exitCode(launch.exit_code) },
    { title: "Node", sort: "host", cell: (launch) => h("a.plain", { href: link("agents", { q: launch.agent_id }) }, launch.node) },
    { title: "Time", sort: "-time", kind: "number", cell: (launch) => elapsed(launch, now) },
    { title: "CPU time", sort: "-cpu", kind: "number", cell: (launch) => launch.cpu_seconds !== null && duration(launch.cpu_seconds) },
    { title: "Peak memory", sort: "-memory", kind: "number", cell: (launch) => launch.peak_memory_bytes && bytes(launch.peak_memory_bytes) },
    { title: "", kind: "wide", cell: (launch) => launch.message ?? launch.address },
  ];
}
