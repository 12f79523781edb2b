// Keeps a page up to date.
// It polls. An event stream in each tab would use up the six connections that a browser allows for one host.

import { ApiError } from "./api.js";
import { h, patch } from "./dom.js";
import { restoreScroll } from "./view.js";
import { empty } from "./widgets.js";

const INTERVAL = 2000;
const banner = document.getElementById("connection");
let again = () => {};

export const refresh = () => again();

/** Calls `draw` now, every two seconds while the tab is seen, and after each change; never twice at once. */
export function keepDrawing(main, draw) {
  let [busy, due, timer, drawnAt] = [false, false, 0, null];
  again = async () => {
    due = true;
    if (busy) return;
    busy = true;
    clearTimeout(timer);
    while (due) {
      due = false;
      try {
        await draw();
        drawnAt = new Date();
        patch(banner);
        if (!due) restoreScroll();
        main.dataset.drawn = "";
      } catch (error) {
        if (!(error instanceof ApiError)) console.error(error);
        if (!drawnAt && [404, 422].includes(error.status)) return void showFailure(main, error);
        const age = drawnAt ? ` This page is as of ${drawnAt.toLocaleTimeString()}.` : "";
        patch(banner, `${error.message}${age} ${error.status === 422 ? "" : "Trying again; jobs carry on meanwhile."}`);
      }
    }
    busy = false;
    timer = setTimeout(() => document.hidden || again(), INTERVAL);
  };
  addEventListener("viewchange", again);
  document.addEventListener("visibilitychange", () => document.hidden || again());
  again();
}

export function showFailure(main, error) {
  const title =
    { 404: "Not found", 422: "This address cannot be used" }[error.status] ?? "This page could not be drawn";
  main.replaceChildren(
    h("div.card", { role: "alert" }, empty(title, error.message, " ", h("a", { href: "/" }, "Go to the overview"))),
  );
}
