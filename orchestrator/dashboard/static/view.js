// The view lives in the URL: each change is a step that Back undoes, and each step keeps its scroll position.

const query = () => new URLSearchParams(location.search);
export const setting = (name, otherwise = "") => query().get(name) ?? otherwise;
export const settingList = (name) => query().getAll(name);

const announce = () => dispatchEvent(new Event("viewchange"));
let typingIn = null;

/** Empty settings are left out. Changes that name the same `typing` one after another make one step. */
export function change(settings, typing = null) {
  const url = new URL(location);
  for (const [name, value] of Object.entries(settings)) {
    url.searchParams.delete(name);
    for (const item of [value].flat().filter(Boolean)) url.searchParams.append(name, item);
  }
  if (url.href === location.href) return;
  noteScroll();
  history[typing && typing === typingIn ? "replaceState" : "pushState"]({ scroll: scrollY }, "", url);
  typingIn = typing;
  announce();
}

// The browser would scroll before there is anything to scroll to.
history.scrollRestoration = "manual";
let [wanted, settling] = [history.state?.scroll ?? null, 0];
const noteScroll = () => wanted === null && history.replaceState({ scroll: scrollY }, "");

/** For after each drawing. */
export function restoreScroll() {
  if (wanted !== null) scrollTo(0, wanted);
  wanted = null;
}

addEventListener("scroll", () => {
  clearTimeout(settling);
  settling = setTimeout(noteScroll, 200);
});
addEventListener("click", noteScroll, true);
addEventListener("focusout", () => (typingIn = null));
addEventListener("popstate", () => {
  [wanted, typingIn] = [history.state?.scroll ?? null, null];
  if (document.activeElement.matches("input, select")) document.activeElement.blur(); // or it would keep its value
  announce();
});
