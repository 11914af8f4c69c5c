// Calls to the master.

import { link, route } from "./address.js";

const PATIENCE_MS = 20_000;
// A cookie would also go to the host's other ports, where jobs run servers. Storage does not.
const SECRET = "sign-in";

export class SignInNeeded extends Error {}

/** Nothing is known, because the master or the queue cannot be reached. */
export class Unavailable extends Error {}

/** The secret of the sign-in, which all tabs share. */
export const secret = {
  get: () => localStorage.getItem(SECRET),
  set: (value) => localStorage.setItem(SECRET, value),
  forget: () => localStorage.removeItem(SECRET),
};

/** The response, if it is a success. */
export async function send(path, options = {}) {
  const headers = { ...(secret.get() && { Authorization: `Bearer ${secret.get()}` }), ...options.headers };
  // Without credentials, a 401 is ours to handle and the browser shows no dialog of its own.
  const settings = { credentials: "omit", redirect: "manual", signal: AbortSignal.timeout(PATIENCE_MS), ...options, headers };
  const response = await fetch(`/dashboard/api/${path}`, settings).catch(() => {
    throw new Unavailable("The master is not answering.");
  });
  if (response.ok) return response;
  if (response.type === "opaqueredirect") {
    followLeader();
    throw new Unavailable("Another master leads now.");
  }
  const Refusal = { 401: SignInNeeded, 503: Unavailable }[response.status] ?? Error;
  throw new Refusal((await response.text()).trim());
}

export async function get(name, parameters = {}) {
  return (await send(`${name}?${new URLSearchParams(parameters)}`)).json();
}

export async function post(name, body = {}, headers = {}) {
  const options = { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json", ...headers } };
  return (await send(name, options)).json();
}

let leaving = false;

/** The leader has another address, and so other storage. The sign-in goes along as a link's code, which works once. */
function followLeader() {
  if (leaving) return;
  leaving = true;
  const { page, parameters } = route();
  const [code, to] = [secret.get(), link(page, parameters)];
  secret.forget();
  location.replace(`/redirect${code ? `#${new URLSearchParams({ code, to })}` : to}`);
}
