import { get } from "./api.js";
import armPage from "./arm.js";
import campaign from "./campaign.js";
import differences from "./differences.js";
import docs from "./docs.js";
import { patch } from "./dom.js";
import { showFailure } from "./live.js";
import overview from "./overview.js";
import submit from "./submit.js";

const byId = (id) => document.getElementById(id);
const root = document.documentElement;

// Signing in hands over the key that changes need. A fragment never leaves the browser.
const key = /^#key=([0-9a-f]{64})$/.exec(location.hash);
if (key) {
  localStorage.setItem("key", key[1]);
  history.replaceState(null, "", location.pathname + location.search);
}

const nameTheOtherTheme = () => patch(byId("theme"), root.dataset.theme === "dark" ? "Light theme" : "Dark theme");
byId("theme").onclick = () => {
  localStorage.setItem("theme", (root.dataset.theme = root.dataset.theme === "dark" ? "light" : "dark"));
  nameTheOtherTheme();
};
nameTheOtherTheme();

byId("sign-out").onclick = async () => {
  await fetch("/sign-out", { method: "POST" });
  localStorage.removeItem("key");
  location.assign("/sign-in");
};
document.querySelector(`nav a[href="${CSS.escape(location.pathname)}"]`)?.setAttribute("aria-current", "page");

get("/me").then(
  (me) => {
    root.classList.toggle("read-only", !me.may_write);
    patch(byId("who"), me.name, !me.may_write && " (read only)");
  },
  () => {}, // the page itself says that the service is away
);

try {
  const [section, first, , second] = location.pathname.split("/").slice(1).map(decodeURIComponent);
  const page = { "": overview, submit, docs, differences, campaigns: second ? armPage : campaign }[section];
  await page(byId("main"), first, second);
} catch (error) {
  showFailure(byId("main"), error);
}
