// Keeps a page up to date.
// It polls. An event stream in each tab would use up the six connections that a browser allows for one host.

import { ApiError } from "./api.js";
import { announce, asOf, noteDrawn } from "./banner.js";
import { checkClusters } from "./clusters.js";
import { h } from "./dom.js";
import { prose } from "./messages.js";
import { restoreScroll } from "./view.js";
import { empty } from "./widgets.js";

const INTERVAL = 2000;
let again = () => {};

export const refresh = () => again();

/**
 * Calls `draw` now, every two seconds while the tab is seen, and after each change; never twice at once.
 * It is given the promise that `clusters()` is up to date.
 */
export function keepDrawing(main, draw) {
  let [busy, due, timer] = [false, false, 0];
  again = async () => {
    due = true;
    if (busy) return;
    busy = true;
    clearTimeout(timer);
    while (due) {
      due = false;
      const check = () => checkClusters().catch(() => {}); // if the service is away, the drawing says so
      const meanwhile = setInterval(check, 2 * INTERVAL); // a drawing may hang on a cluster that has gone silent
      try {
        await draw(check());
        noteDrawn();
        announce("drawing");
        if (!due) restoreScroll();
        main.dataset.drawn = "";
      } catch (error) {
        if (!(error instanceof ApiError)) console.error(error);
        if (!asOf() && [404, 422].includes(error.status)) return void showFailure(main, error);
        const [cause, remedy] =
          error.status === 422 ? badSetting(error) : [prose(error.message), "Trying again; jobs carry on meanwhile."];
        announce("drawing", [cause, ` ${asOf()} `, remedy]);
      } finally {
        clearInterval(meanwhile);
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
  const [cause, remedy] = error.status === 422 ? badSetting(error) : [prose(error.message)];
  const overview = h("a", { href: "/" }, "Go to the overview");
  announce("drawing");
  main.replaceChildren(
    h("div.card", { role: "alert" }, empty(title, h("p", {}, cause), h("div.row.ways", {}, remedy, overview))),
  );
  addEventListener("popstate", () => location.reload()); // nothing is left to draw the step before
}

/** The cause in the names of the page's settings, and a link without them. The API has other names for some. */
function badSetting({ message, rejected }) {
  const url = new URL(location);
  const settings = [...url.searchParams];
  const dropped = [];
  for (const [parameter, value] of Object.entries(rejected)) {
    const alike = settings.filter((each) => each[1] === value).map(([name]) => name);
    const names = alike.includes(parameter) ? [parameter] : alike;
    if (names.length) message = message.replace(`\`${parameter}\``, () => `\`${names[0]}\``);
    names.forEach((name) => url.searchParams.delete(name, value));
    dropped.push(...names);
  }
  const link = dropped.length
    ? h("a", { href: url.pathname + url.search }, `Show this page without “${[...new Set(dropped)].join("”, “")}”`)
    : settings.length > 0 && h("a", { href: url.pathname }, "Show this page without its settings");
  return [prose(message), link];
}
