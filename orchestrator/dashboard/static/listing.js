// Searching, filtering and sorting lists of arms. The overview and the campaign page share it.

import { armPath } from "./api.js";
import { h } from "./dom.js";
import { duration, endsAt, hours, number, whole } from "./format.js";
import { change, setting } from "./view.js";
import { badge, choice, empty, meter } from "./widgets.js";

const PAGE = 25;
const MOST = 1000;
const STATES = ["running", "queued", "stopping", "held", "completed", "cancelled", "failed"];
const SORTS = {
  activity: "Activity",
  name: "Name",
  progress: "Progress",
  loss: "Loss",
  left: "Time left",
  gpu_hours: "GPU hours",
};
const DESCENDING = ["progress", "gpu_hours"];

export function searchQuery() {
  const settings = ["search", "state", "sort", "reverse"].map((name) => [name, setting(name)]);
  return { ...Object.fromEntries(settings), limit: setting("limit", PAGE) };
}

export function toolbar() {
  const search = h("input", {
    type: "search",
    placeholder: "Name, reason or job id",
    maxlength: 500,
    value: setting("search"),
    oninput: (event) => change({ search: event.target.value, limit: "" }),
  });
  const states = [
    ["", "Any"],
    ["attention", "Needs attention"],
    ...STATES.map((state) => [state, state[0].toUpperCase() + state.slice(1)]),
  ];
  return h(
    "div.row",
    { role: "search" },
    h("label.grow", {}, "Search", search),
    choice("State", states, setting("state"), (state) => change({ state, limit: "" })),
    choice("Sort", Object.entries(SORTS), setting("sort", "activity"), (sort) => change({ sort, reverse: "" })),
  );
}

/** A column whose heading sorts by it. */
export function sorts(sort, column) {
  const [active, reversed] = [setting("sort") === sort, Boolean(setting("reverse"))];
  const order = active && (reversed !== DESCENDING.includes(sort) ? "descending" : "ascending");
  const button = h(
    "button",
    { type: "button", onclick: () => change({ sort, reverse: active && !reversed && "1" }) },
    column.title,
  );
  return { ...column, heading: h("th", { scope: "col", class: column.class, "aria-sort": order }, button) };
}

function timeLeft({ seconds_left: seconds, left_is_a_minimum: more }) {
  const title = more
    ? "And more, for the arms that are waiting"
    : `About ${endsAt(seconds)}, plus any time in the queue`;
  return seconds != null && h("span", { title }, more && "≥ ", duration(seconds));
}

/** Says so if a running arm has reported nothing for a while, by its own pace. */
export function silence(arm) {
  const quiet = (Date.now() - Date.parse(arm.changed_at)) / 1000;
  const pace = arm.seconds_left / (arm.until - arm.update) || 0;
  return (
    arm.state === "running" && quiet > Math.max(60, 10 * pace) && badge("warning", `no update for ${duration(quiet)}`)
  );
}

export function figureColumns(lossOf) {
  return [
    sorts("loss", { title: "Loss", class: "number", cell: (row) => number(lossOf(row)) }),
    sorts("left", { title: "Time left", class: "number", cell: (row) => timeLeft(row) }),
    sorts("gpu_hours", { title: "GPU hours", class: "number", cell: (row) => hours(row.gpu_hours) }),
  ];
}

export function armColumns() {
  const progress = (arm) => [
    whole(arm.update),
    arm.until && [` / ${whole(arm.until)}`, meter(arm.update / arm.until, arm.state)],
  ];
  return [
    { title: "State", bare: true, cell: (arm) => badge(arm.state) },
    sorts("progress", { title: "Update", cell: progress }),
    ...figureColumns((arm) => arm.metrics.loss),
  ];
}

export const armLink = (arm, label = `${arm.campaign}/${arm.name}`) => h("a.name", { href: armPath(arm) }, label);

export function showMore(shown, matching) {
  if (shown >= matching) return null;
  const button = h(
    "button",
    { type: "button", onclick: () => change({ limit: Math.min(MOST, shown * 4) }) },
    "Show more",
  );
  return h(
    "div.row.end",
    {},
    h("span.muted", {}, `${whole(shown)} of ${whole(matching)}`),
    shown < MOST ? button : "Search to see others.",
  );
}

export function nothingMatches() {
  const clear = h(
    "button",
    { type: "button", onclick: () => change({ search: "", state: "" }) },
    "Clear the search and the filter",
  );
  return empty("No arm matches", h("p", {}, clear));
}
