import { patch } from "./dom.js";
import { showFailure } from "./live.js";
import { me, signOut, takeTheKey } from "./session.js";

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
  const [, first, , second] = location.pathname.split("/").slice(1).map(decodeURIComponent);
  const { default: page } = await import(`./${byId("main").dataset.module}`);
  await page(byId("main"), first, second);
} catch (error) {
  showFailure(byId("main"), error);
}
