// Calls to the master.

const PATIENCE_MS = 20_000;

export class SignInNeeded extends Error {}

/** Nothing is known, because the master or the queue cannot be reached. */
export class Unavailable extends Error {}

/** The response, if it is a success. */
export async function send(path, options = {}) {
  const token = sessionStorage.getItem("token");
  const headers = { ...(token && { Authorization: `Bearer ${token}` }), ...options.headers };
  // Without credentials, a 401 is ours to handle and the browser shows no dialog of its own.
  const settings = { credentials: "omit", signal: AbortSignal.timeout(PATIENCE_MS), ...options, headers };
  const response = await fetch(`/dashboard/api/${path}`, settings).catch(() => {
    throw new Unavailable("The master is not answering.");
  });
  if (response.ok) return response;
  const Refusal = { 401: SignInNeeded, 503: Unavailable }[response.status] ?? Error;
  throw new Refusal((await response.text()).trim());
}

export async function get(name, parameters = {}) {
  return (await send(`${name}?${new URLSearchParams(parameters)}`)).json();
}
