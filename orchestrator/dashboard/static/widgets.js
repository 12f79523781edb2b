import { h } from "./dom.js";
import { percent, words } from "./format.js";

const RING = "M8 1.5a6.5 6.5 0 1 0 0 13a6.5 6.5 0 0 0 0-13";
const LOOKS = [
  ["busy", "M4.5 2.5v11l9-5.5z", "running"],
  ["good", "M2.5 8.5l4 4l7-8.5", "completed finished valid"],
  ["bad", "M3.5 3.5l9 9M12.5 3.5l-9 9", "failed invalid crashed refused hang out_of_memory lost"],
  ["warn", "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1", "attention warning node_failure superseded unverified"],
  ["idle", `${RING}M8 4.5V8l2.5 1.5`, "queued standby time_limit"],
  ["warn", "M4 4h8v8h-8z", "stopping"],
  ["idle", "M5.5 3v10M10.5 3v10", "held preempted"],
  ["idle", `${RING}M3.5 12.5l9-9`, "cancelled unused"],
  ["idle", "M2 8h11M9 4l4 4l-4 4", "handed_off"],
];
const lookOf = (state) => LOOKS.find((look) => look[2].split(" ").includes(state)) ?? LOOKS.at(-1);
export const tone = (state) => lookOf(state)[0];

/** A shape and a word, so that colour is never the only sign. */
export function badge(state, label = words(state)) {
  const icon = h("svg", { viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: lookOf(state)[1] }));
  return h("span.badge", { class: tone(state) }, icon, label);
}

export function meter(share, state = "running") {
  const width = `width: ${Math.min(100, share * 100).toFixed(1)}%`;
  return h(
    "span.meter",
    { class: tone(state), role: "img", "aria-label": `${percent(share)} done` },
    h("i", { style: width }),
  );
}

export const swatch = (colour) => h("span.swatch", { style: `background: ${colour}` });
export const sample = ({ colour, dash = "none" }) =>
  h(
    "svg.sample",
    { viewBox: "0 0 26 8", "aria-hidden": "true" },
    h("path", { d: "M2 4H24", style: `stroke: ${colour}; stroke-dasharray: ${dash}` }),
  );
export const tile = (label, value, ...more) => h("div.tile", {}, label, h("b", {}, value || "–"), more);
export const empty = (title, ...detail) => h("div.empty", {}, h("strong", {}, title), detail);
export const facts = (pairs) =>
  h(
    "dl",
    {},
    pairs.filter(([, value]) => value).map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );

export function card(title, aside, ...content) {
  return h("section.card", { "aria-label": title }, h("header.row.apart", {}, h("h2", {}, title), aside), content);
}

export function choice(label, options, value, onChange) {
  const items = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  const select = h(
    "select",
    { value, "aria-label": label, onchange: ({ target }) => onChange(target.value, target) },
    items.map(([key, name]) => h("option", { value: key }, name)),
  );
  return h("label", {}, label, select);
}

/** One choice, and under the label `more` further ones, each of which a button takes away again. */
export function several(label, more, options, [first = "", ...others], onChange) {
  const all = first ? [first, ...others] : [];
  const left = options.filter((option) => !Array.isArray(option) && !all.includes(option));
  const without = (value) => all.filter((each) => each !== value);
  const chip = (value) =>
    h(
      "button",
      { type: "button", "aria-label": `Remove ${value}`, onclick: () => onChange(without(value)) },
      `${value} ✕`,
    );
  const add = (value, select) => {
    select.value = ""; // a drawing leaves the control that has the focus alone
    onChange([...all, value]);
  };
  return h(
    "span.row.close",
    {},
    choice(label, options, first, (value) =>
      onChange(value ? [value, ...others.filter((each) => each !== value)] : []),
    ),
    more && options.includes(first) && left.length > 0 && choice(more, [["", "…"], ...left], "", add),
    others.map(chip),
  );
}

export function toggle(label, checked, onChange) {
  return h(
    "label",
    {},
    h("input", { type: "checkbox", checked, onchange: (event) => onChange(event.target.checked) }),
    label,
  );
}

export function field(label, control, hint) {
  return h("label.field", {}, label, control, hint && h("small.muted", {}, hint));
}

/** Each column has a `title`, a `cell(row)`, and perhaps a `class`, a `heading` and a `filter`.
 * It is `bare` if it needs no label on a phone. */
export function table(label, columns, rows, key, more = "") {
  const heading = (column) => column.heading ?? h("th", { scope: "col", class: column.class }, column.title);
  const cell = (row) => (column) =>
    h("td", { class: column.class, "data-label": !column.bare && column.title }, column.cell(row));
  const filters = columns.map((column) => column.filter);
  const body = rows.map((row) => h("tr", { "data-key": key(row) }, columns.map(cell(row))));
  const content = h(
    "table",
    { "aria-label": label },
    h(
      "thead",
      {},
      h("tr", {}, columns.map(heading)),
      filters.some(Boolean) &&
        h(
          "tr.filters",
          {},
          filters.map((filter) => h("td", {}, filter)),
        ),
    ),
    h("tbody", {}, body),
  );
  return h("div.scroll", { class: more }, content);
}
