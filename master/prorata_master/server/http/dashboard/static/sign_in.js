// Signing in, by a link or with a token, and signing out.

import { post, secret, SignInNeeded } from "./api.js";
import { h } from "./dom.js";
import { moment, sentence } from "./format.js";
import { card } from "./parts.js";
import { refresh } from "./refresh.js";
import { toast } from "./toast.js";

let refusal;

// Another tab has signed in or out.
window.addEventListener("storage", () => refresh());

async function signIn(path, headers) {
  try {
    secret.set((await post(path, {}, headers)).secret);
    refusal = undefined;
  } catch (error) {
    refusal = error.message;
  }
}

/** If the address holds a code, sign in with it, and go to the page that it names. */
export async function redeemLink() {
  if (!location.hash.startsWith("#code=")) return;
  const given = new URLSearchParams(location.hash.slice(1));
  history.replaceState(null, "", given.get("to")?.startsWith("#/") ? given.get("to") : "#/");
  await signIn("sign-in", { "X-Sign-In-Code": encodeURI(given.get("code")) });
}

/** The browser forgets first, since a frozen master would keep it waiting, still signed in. */
async function signOut() {
  const recorded = post("sign-out");
  secret.forget();
  for (const selector of ["main", "#account"]) document.querySelector(selector).replaceChildren();
  // A refresh that is under way was asked while signed in, and this one takes its place.
  refresh();
  try {
    await recorded;
  } catch (error) {
    if (!(error instanceof SignInNeeded)) refusal = `This browser is signed out, but the master could not record it. ${sentence(error.message)}`;
  }
  await refresh();
  document.querySelector("[name=token]")?.focus();
}

/** What stands in for any page while the master answers with `error`. */
export function signInPage(error) {
  const submit = async (event) => {
    event.preventDefault();
    await signIn("sign-in-with-token", { Authorization: `Bearer ${event.target.elements.token.value.trim()}` });
    refresh();
  };
  const notice = refusal ?? (secret.get() && error.message);
  const field = h("input", { name: "token", type: "password", autocomplete: "off", required: true, pattern: "\\s*[!-~]+\\s*", "aria-label": "Token", placeholder: "Token" });
  return h(
    "div.sign-in",
    card(
      "Sign in",
      null,
      notice && h("p.banner", { role: "alert" }, sentence(notice).replace(/^you/, "You")),
      h("p", { "data-key": "how" }, "Run ", h("code", "prorata dashboard"), " and open the link that it prints, or paste your token. The browser does not keep it."),
      h("form", { onsubmit: submit }, field, h("button.primary", "Sign in")),
    ),
  );
}

/** What the header says of the viewer. `status` is null while nobody is signed in. */
export function account(status) {
  if (!status) return [];
  const { name, roles, operator, lead, expires_at } = status.viewer;
  if (!expires_at) return [h("span.muted", "No sign-in is needed")];
  // A link has failed, and an earlier sign-in holds. It may be somebody else's.
  if (refusal) toast(`${sentence(refusal)} You are still signed in as ${name}.`, { bad: true });
  refusal = undefined;
  const rights = operator ? "An operator" : `${lead ? "Lead of" : "May use"} ${roles.join(", ") || "no role"}`;
  return [
    h("button.viewer", { popovertarget: "rights" }, h("span.unseen", "Signed in as "), h("strong", name)),
    h("div", { id: "rights", popover: "auto" }, h("div", `${rights}.`), h("div.muted", `The sign-in ends ${moment(expires_at)}.`)),
    h("button", { onclick: signOut }, "Sign out"),
  ];
}
