// Searching, filtering and sorting lists of arms. The overview and the campaign page share it.

import { armPath } from "./api.js";
import { h } from "./dom.js";
import { duration, endsAt, hours, minute, whole, words } from "./format.js";
import { change, setting } from "./view.js";
import { badge, choice, empty, meter, toggle } from "./widgets.js";

const PAGE = 25;
const MOST = 1000;
const STATES = ["running", "queued", "stopping", "held", "completed", "cancelled", "failed"];
const ORDER = ["failed", "running", "stopping", "queued", "held", "cancelled", "completed", "handed_off"];

export function searchQuery() {
  const settings = ["search", "state", "sort", "reverse", "archived"].map((name) => [name, setting(name)]);
  return { ...Object.fromEntries(settings), limit: setting("limit", PAGE) };
}

export function toolbar(orders, usual) {
  const search = h("input", {
    type: "search",
    placeholder: "Name, tag, state, job id, or lr=3e-4",
    maxlength: 500,
    value: setting("search"),
    oninput: (event) => change({ search: event.target.value, limit: "" }, "search"),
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
    choice("Sort", orders, setting("sort", usual), (sort) => change({ sort, reverse: "" })),
    toggle("Archived too", Boolean(setting("archived")), (on) => change({ archived: on && "1" })),
  );
}

/** A column whose heading sorts by it. */
export function sorts(sort, column, { usual, descends } = {}) {
  const [active, reversed] = [setting("sort", usual) === sort, Boolean(setting("reverse"))];
  const order = active && (reversed !== Boolean(descends) ? "descending" : "ascending");
  // A second press may come before the first has been drawn, so it goes by the address and not by this drawing.
  const onclick = () => change({ sort, reverse: setting("sort", usual) === sort && !setting("reverse") && "1" });
  const button = h("button", { type: "button", onclick }, column.title);
  return { ...column, heading: h("th", { scope: "col", class: column.class, "aria-sort": order }, button) };
}

function timeLeft({ seconds_left: seconds, left_is_a_minimum: more, expected_finish: finish }) {
  if (seconds == null) return false;
  const title = more
    ? "And more, for the arms that wait or are silent"
    : finish
      ? `Of training. With the queue, it is expected to finish about ${minute(finish)}`
      : `About ${endsAt(seconds)}, plus any time in the queue`;
  return h("span", { title }, more && "≥ ", duration(seconds));
}

export const timeColumns = {
  left: { title: "Time left", class: "number", cell: timeLeft },
  gpu_hours: { title: "GPU hours", class: "number", cell: (row) => hours(row.gpu_hours) },
};

export const progressColumn = {
  title: "Update",
  cell: (arm) => [whole(arm.update), arm.until && [` / ${whole(arm.until)}`, meter(arm.update / arm.until, arm.state)]],
};

/** An arm is only green if all went well, and only plain blue if it trains. */
export function stateOf(arm) {
  const failed = arm.after?.state === "failed" ? "after" : arm.evaluations.failed && "evaluation";
  const amiss = [
    failed && `${failed} failed`,
    arm.silent_for && `silent for ${duration(arm.silent_for)}`,
    arm.setback && "retrying",
  ].find(Boolean);
  const said = [words(arm.state), amiss, arm.archived && "archived"].filter(Boolean).join(", ");
  return badge(amiss && arm.state !== "failed" ? "warning" : arm.state, said);
}

export const reasonOf = (arm) =>
  [
    arm.setback,
    arm.after?.state === "failed" ? arm.after.reason : arm.reason,
    arm.expected_start && `Expected to start about ${minute(arm.expected_start)}.`,
  ]
    .filter(Boolean)
    .join(" ");

export function stateCounts({ states, attention }) {
  const counts = ORDER.filter((state) => states[state]);
  return h(
    "span.badges",
    {},
    counts.map((state) => badge(state, `${whole(states[state])} ${words(state)}`)),
    attention > (states.failed ?? 0) &&
      badge("attention", `${whole(attention)} ${attention > 1 ? "need" : "needs"} attention`),
  );
}

/** A count that filters the list. */
export function stateTile(state, label, count = 0) {
  const pressed = setting("state") === state;
  const onclick = () => change({ state: pressed ? "" : state });
  const attributes = { type: "button", "aria-pressed": String(pressed), onclick };
  return h("button.tile", attributes, count ? badge(state, label) : label, h("b", {}, whole(count)));
}

export const labels = (arm) => arm.tags.map((tag) => h("span.tag", {}, tag));

export const armLink = (arm, label = `${arm.campaign}/${arm.name}`) => h("a.name", { href: armPath(arm) }, label);

export function linkTo(fullName) {
  const [campaign, name] = fullName.split("/");
  return h("a", { href: armPath({ campaign, name }) }, fullName);
}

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
    { type: "button", onclick: () => change({ search: "", state: "", filter: "" }) },
    "Clear the search and the filters",
  );
  return empty(
    "No arm matches",
    "Search takes names, tags, states and params. Metrics are filtered in a campaign's table.",
    h("p", {}, clear),
  );
}
