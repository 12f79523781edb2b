import armPage from "./arm.js";
import campaign from "./campaign.js";
import differences from "./differences.js";
import docs from "./docs.js";
import { patch } from "./dom.js";
import { showFailure } from "./live.js";
import overview from "./overview.js";
import { me, signOut, takeTheKey } from "./session.js";
import submit from "./submit.js";

const byId = (id) => document.getElementById(id);
const root = document.documentElement;

takeTheKey();

const nameTheOtherTheme = () => patch(byId("theme"), root.dataset.theme === "dark" ? "Light theme" : "Dark theme");
byId("theme").onclick = () => {
  localStorage.setItem("theme", (root.dataset.theme = root.dataset.theme === "dark" ? "light" : "dark"));
  nameTheOtherTheme();
};
nameTheOtherTheme();

byId("sign-out").onclick = signOut;
document.querySelector(`nav a[href="${CSS.escape(location.pathname)}"]`)?.setAttribute("aria-current", "page");

me.then((caller) => {
  if (!caller) return;
  root.classList.toggle("read-only", !caller.may_write);
  patch(byId("who"), caller.name, !caller.may_write && " (read only)");
});

try {
  const [section, first, , second] = location.pathname.split("/").slice(1).map(decodeURIComponent);
  const page = { "": overview, submit, docs, differences, campaigns: second ? armPage : campaign }[section];
  await page(byId("main"), first, second);
} catch (error) {
  showFailure(byId("main"), error);
}
