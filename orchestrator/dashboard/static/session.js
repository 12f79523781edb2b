// Who is signed in, and signing out.

import { get } from "./api.js";
import { announce } from "./banner.js";

const PATIENCE = 4000;

/** Null if the service is away, which the page itself says. */
export const me = get("/me").catch(() => null);

/** Signing in hands over the key that changes need. A fragment never leaves the browser. */
export function takeTheKey() {
  const key = /^#key=([0-9a-f]{64})$/.exec(location.hash);
  if (!key) return;
  localStorage.setItem("key", key[1]);
  history.replaceState(null, "", location.pathname + location.search);
}

export async function signOut() {
  localStorage.removeItem("key");
  localStorage.removeItem("campaign");
  sessionStorage.clear();
  announce("signOut", "Signing out…");
  const answer = await fetch("/sign-out", { method: "POST", signal: AbortSignal.timeout(PATIENCE) }).catch(() => null);
  if (answer?.ok || answer?.status === 401) return location.assign("/sign-in");
  announce(
    "signOut",
    "You are not signed out, since the service did not confirm it. This browser can no longer change anything, " +
      "but it can still read. Press Sign out again when the service is back.",
  );
}

// Each tab has its own draft of a campaign, which may hold secrets.
addEventListener("storage", ({ key, newValue }) => key === "key" && !newValue && sessionStorage.clear());
