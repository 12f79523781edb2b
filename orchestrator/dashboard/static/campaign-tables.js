// A campaign's groups and arms, ranked. Each column sorts and filters.

import { clusterColumn } from "./clusters.js";
import { lookOf, MOST_CURVES } from "./curves.js";
import { h } from "./dom.js";
import { number, plural, spread, whole } from "./format.js";
import { armLink, labels, nothingMatches, progressColumn, showMore, sorts, stateOf, timeColumns } from "./listing.js";
import { selectColumn, selectionBar } from "./selection.js";
import { change, settingList } from "./view.js";
import { card, sample, table } from "./widgets.js";

const NONE = "/"; // no arm or group has this name

export function sortChoices({ metrics, params }) {
  return [
    ...["last", "best"].map((key) => [key, titleOf(key, metrics)]),
    ...Object.entries({ name: "Name", state: "State", update: "Update", left: "Time left", gpu_hours: "GPU hours" }),
    ...params.map((name) => [`params.${name}`, name]),
  ];
}

const titleOf = (key, metrics) => `${key === "last" ? "Last" : "Best"} ${metrics[0] ?? "value"}`;

function sortable(found, key, column) {
  const descends = ["last", "best"].includes(key) && found.wins === "max";
  return sorts(key, column, { usual: "last", descends });
}

function filterable(key, column, label = column.title) {
  const own = (each) => each.startsWith(`${key}:`);
  const oninput = ({ target }) => {
    const others = settingList("filter").filter((each) => !own(each));
    change({ filter: [...others, target.value && `${key}:${target.value}`], limit: "" }, key);
  };
  const attributes = {
    type: "search",
    "aria-label": `Filter ${label}`,
    placeholder: column.class === "number" ? "< > =" : "Filter",
    maxlength: 200,
    value: settingList("filter")
      .find(own)
      ?.slice(key.length + 1),
    oninput,
  };
  return { ...column, filter: h("input", attributes) };
}

function drawBox({ drawn }, name) {
  const mine = drawn.find((each) => each.name === name);
  const others = drawn.filter((each) => each !== mine).map((each) => each.name);
  const box = h("input", {
    type: "checkbox",
    checked: Boolean(mine),
    disabled: others.length >= MOST_CURVES,
    "aria-label": `Draw ${name}`,
    title: others.length >= MOST_CURVES ? `At most ${MOST_CURVES} are drawn` : "Draw it",
    onchange: ({ target }) => change({ draw: target.checked ? [...others, name] : others.length ? others : NONE }),
  });
  return h("label.pick", {}, box, sample(mine ? lookOf(mine) : { colour: "transparent" }));
}

export function groupsTable(found) {
  if (!found.group.length) return h("div");
  const column = (key, plain) => filterable(`group.${key}`, sortable(found, key, plain), `groups by ${plain.title}`);
  const figure = (key) => (group) => {
    const lacking = group[key]?.count < group.arms && ` (${whole(group[key].count)} of ${whole(group.arms)})`;
    return group[key] && [spread(group[key]), h("span.muted", {}, lacking)];
  };
  const columns = [
    column("name", { title: "Group", class: "wraps wide name", bare: true, cell: (group) => group.name }),
    { title: "Draw", cell: (group) => drawBox(found, group.name) },
    ...["last", "best"].map((key) =>
      column(key, { title: titleOf(key, found.metrics), class: "number", cell: figure(key) }),
    ),
    ...Object.entries({ arms: "Arms", completed: "Completed", failed: "Failed", update: "Least update" }).map(
      ([key, title]) => column(key, { title, class: "number", cell: (group) => whole(group[key]) }),
    ),
  ];
  return card(
    "Groups",
    h(
      "span.muted",
      {},
      `${plural(found.matching.groups, "group")}, with the mean and standard deviation of their arms`,
    ),
    table("Groups", columns, found.groups, (group) => group.name),
    showMore(found.groups.length, found.matching.groups),
  );
}

export function armsTable(found, aside) {
  const column = (key, plain) => filterable(key, sortable(found, key, plain));
  const figure = (key, cell) => column(key, { title: titleOf(key, found.metrics), class: "number", cell });
  const param = (name) =>
    column(`params.${name}`, {
      title: name,
      cell: ({ params }) => Object.hasOwn(params, name) && h("code", { title: params[name] }, shorten(params[name])),
    });
  const columns = [
    selectColumn(found.arms),
    column("name", { title: "Arm", class: "wraps", bare: true, cell: (arm) => [armLink(arm, arm.name), labels(arm)] }),
    !found.group.length && { title: "Draw", cell: (arm) => drawBox(found, arm.name) },
    column("state", { title: "State", class: "state", bare: true, cell: stateOf }),
    ...clusterColumn(found.arms),
    figure("last", (arm) => number(arm.last)),
    figure("best", (arm) => arm.best_at && [number(arm.best), h("small.muted.under", {}, `at ${whole(arm.best_at)}`)]),
    ...found.params.map(param),
    column("update", progressColumn),
    ...Object.entries(timeColumns).map(([key, plain]) => column(key, plain)),
  ];
  return card(
    "Arms",
    h("div.row", {}, h("span.muted", {}, `${plural(found.matching.arms, "arm")}, with the params that differ`), aside),
    selectionBar(found.arms),
    table("Arms", columns.filter(Boolean), found.arms, (arm) => arm.name),
    !found.arms.length && nothingMatches(),
    showMore(found.arms.length, found.matching.arms),
  );
}

const shorten = (value) => (value.length > 28 ? `${value.slice(0, 12)}…${value.slice(-14)}` : value);
