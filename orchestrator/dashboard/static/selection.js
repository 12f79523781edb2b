// Selecting arms in a table, to act on them or compare them. The selection outlasts a search, but not the page.

import { selectionButtons } from "./actions.js";
import { fullName } from "./dialog.js";
import { h, patch } from "./dom.js";
import { whole } from "./format.js";

const selected = new Map(); // by full name, each as it was last listed
let listed = [];

const isSelected = (arm) => selected.has(fullName(arm));
const allSelected = (arms) => arms.length > 0 && arms.every(isSelected);

function select(arms, wanted) {
  for (const arm of arms) wanted ? selected.set(fullName(arm), arm) : selected.delete(fullName(arm));
  redraw();
}

/** At once, without waiting for the service. */
function redraw() {
  for (const bar of document.querySelectorAll(".selection")) patch(bar, barContent());
  for (const box of document.querySelectorAll("td.select input")) box.checked = selected.has(box.name);
  for (const box of document.querySelectorAll("th.select input")) box.checked = allSelected(listed);
}

addEventListener("armleft", (event) => selected.delete(event.detail) && redraw());

export function selectColumn(arms) {
  const box = (some, attributes) =>
    h("input", {
      type: "checkbox",
      checked: allSelected(some),
      onchange: (event) => select(some, event.target.checked),
      ...attributes,
    });
  return {
    title: "Select",
    class: "select",
    bare: true,
    heading: h("th.select", { scope: "col" }, box(arms, { "aria-label": "Select all listed arms" })),
    cell: (arm) => box([arm], { name: fullName(arm), "aria-label": `Select ${fullName(arm)}` }),
  };
}

export function selectionBar(arms) {
  listed = arms;
  for (const arm of arms.filter(isSelected)) selected.set(fullName(arm), arm);
  return h("div.selection.row.close", { role: "group", "aria-label": "Selection" }, barContent());
}

function barContent() {
  const names = new Set(listed.map(fullName));
  const arms = [...selected].map(([name, arm]) => ({ ...arm, unlisted: !names.has(name) }));
  const unlisted = arms.filter((arm) => arm.unlisted).length;
  const count = arms.length
    ? [h("strong", {}, `${whole(arms.length)} selected`), unlisted > 0 && `, ${whole(unlisted)} not listed here`]
    : ["Select two arms to compare them", h("span.writes", {}, ", or any to act on them"), "."];
  const pair = arms.length === 2 && new URLSearchParams({ left: fullName(arms[0]), right: fullName(arms[1]) });
  // A phone has no headings, and so no box for all.
  const all = h("button.select-all", { type: "button", onclick: () => select(listed, true) }, "Select all");
  return [
    h("span.muted", { "aria-live": "polite", tabindex: -1 }, count),
    arms.length > 0 && [
      selectionButtons(arms),
      pair && h("a.button", { href: `/differences?${pair}` }, "Compare"),
      h("button.quiet.clear", { type: "button", "aria-label": "Clear the selection", onclick: clear }, "Clear"),
    ],
    !allSelected(listed) && all,
  ];
}

function clear(event) {
  event.target.closest(".selection").firstChild.focus(); // as this button goes
  select([...selected.values()], false);
}
