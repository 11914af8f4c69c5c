// Tasks, and the frameworks that launch them.

import { link } from "./address.js";
import { h } from "./dom.js";
import { amounts, count, duration } from "./format.js";
import { list } from "./list.js";
import { badge, tags } from "./parts.js";

const filters = (...labels) => labels.map((label) => ({ name: label.toLowerCase(), label }));

const source = (task) => (task.job ? h("a", { href: link("job", { id: task.job, task: task.id }) }, task.name) : [task.framework, task.name && h("span.muted", ` ${task.name}`)]);

export const tasks = (get, parameters, { now, recovering, viewer }) =>
  Promise.all([
    list(parameters, {
      title: "Tasks",
      noun: "task",
      hint: "id, job, framework, node or message",
      load: (query) => get("tasks", query),
      key: (task) => task.key,
      filters: filters("State", "Role", "Owner", "Node"),
      columns: [
        { title: "Task", sort: "id", kind: "name", cell: (task) => h("code", task.id) },
        { title: "Of", kind: "name", cell: source },
        { title: "State", sort: "state", cell: (task) => badge(task.state, task.exit_code ? `${task.state} (${task.exit_code})` : task.state) },
        { title: "Role", sort: "role", kind: "name", cell: (task) => task.role },
        { title: "Owner", sort: "owner", cell: (task) => task.owner },
        { title: "Node", sort: "node", cell: (task) => task.node },
        { title: "Size", cell: (task) => [amounts(task.resources), tags(task.revocable ? ["borrowed"] : [])] },
        { title: "Launched", sort: "-launched", kind: "number", cell: (task) => task.launched_at > 0 && `${duration(now - task.launched_at)} ago` },
        { title: "", kind: "wide.muted", cell: (task) => task.message },
      ],
      aside: h("span.aside", `${viewer.operator ? "Those" : "Yours and your teams': those"} that run, and the latest to have ended since the master started`),
      nothing: `There are no tasks${viewer.operator ? "" : " that you may see"}.`,
      incomplete: recovering,
    }),
    list(parameters, {
      title: "Frameworks",
      noun: "framework",
      prefix: "frameworks.",
      limit: 10,
      load: (query) => get("frameworks", query),
      key: (framework) => framework.id,
      filters: filters("State", "Owner"),
      columns: [
        { title: "Framework", sort: "name", kind: "name", cell: (framework) => h("strong", { title: framework.id }, framework.name) },
        { title: "State", sort: "state", cell: (framework) => badge(framework.state) },
        { title: "Owner", sort: "owner", cell: (framework) => framework.owner },
        { title: "Offers", sort: "-offers", kind: "number", cell: (framework) => framework.offers },
        { title: "Holds", cell: (framework) => amounts(framework.used) },
        { title: "Roles", kind: "wide", cell: (framework) => [tags(framework.roles), framework.more_roles > 0 && ` and ${count(framework.more_roles)} more`] },
      ],
      nothing: "You have no framework of your own.",
    }),
  ]);
