// Signing in, by a link or with a token.

import { send } from "./api.js";
import { h } from "./dom.js";
import { card } from "./parts.js";
import { refresh } from "./refresh.js";

let refusal;

/** If the address holds a code, sign in with it. */
export async function redeemLink() {
  const code = location.hash.match(/^#code=([\w-]+)$/)?.[1];
  if (!code) return;
  history.replaceState(null, "", "#/");
  try {
    const response = await send("sign-in", { method: "POST", headers: { "X-Sign-In-Code": code } });
    sessionStorage.setItem("token", (await response.json()).token);
  } catch (error) {
    refusal = error.message;
  }
}

/** What stands in for any page while the master answers with `error`. */
export function signInPage(error) {
  const submit = (event) => {
    event.preventDefault();
    refusal = undefined;
    sessionStorage.setItem("token", event.target.elements.token.value.trim());
    refresh();
  };
  const notice = refusal ?? (sessionStorage.getItem("token") && error.message);
  const field = h("input", { name: "token", type: "password", required: true, pattern: "\\s*[!-~]+\\s*", "aria-label": "Token", placeholder: "Token" });
  return h(
    "div.sign-in",
    card(
      "Sign in",
      null,
      notice && h("p.banner", { role: "alert" }, notice),
      h("p", "Run ", h("code", "prorata dashboard"), " and open the link that it prints, or paste your token."),
      h("form", { onsubmit: submit }, field, h("button.primary", "Sign in")),
    ),
  );
}

/** What the header says of the viewer. `status` is null while nobody is signed in. */
export const account = (status) => [status && h("span.muted", status.principal)];
