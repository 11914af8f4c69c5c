// The address holds all that a page shows, as `#/page?name=value`, so any view can be shared.

export function route() {
  const [, page, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { page, parameters: Object.fromEntries(new URLSearchParams(query)) };
}

/** A parameter that is empty is left out. */
export function link(page, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  const query = String(new URLSearchParams(given)).replaceAll("%2F", "/");
  return `#/${page}${query && "?"}${query}`;
}

/** A link to this page with some of its parameters changed. */
export function here(changes) {
  const { page, parameters } = route();
  return link(page, { ...parameters, ...changes });
}

/** Follow `here(changes)`. With `replace`, Back does not return to the present address. */
export function go(changes, { replace = false } = {}) {
  location[replace ? "replace" : "assign"](here(changes));
}
