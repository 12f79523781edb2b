// What differs between two arms: their settings side by side, and a diff of their code.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { plural } from "./format.js";
import { linkTo } from "./listing.js";
import { keepDrawing } from "./live.js";
import { change, setting } from "./view.js";
import { badge, card, empty, field, table } from "./widgets.js";

const SIDES = { left: "Left arm", right: "Right arm" };
const OPEN_AT_FIRST = 5;
const CHANGES = { added: "only on the right", removed: "only on the left", changed: "changed", unknown: "not known" };

export default function differences(main) {
  const pickers = Object.keys(SIDES).map(picker);
  const [left, right] = pickers.map((each) => each.input);
  const show = (first, second) => change({ left: first.value.trim(), right: second.value.trim() });
  const form = h(
    "form.card.pickers",
    { onsubmit: (event) => (event.preventDefault(), show(left, right)) },
    pickers.map((each) => each.node),
    h(
      "div.row.close",
      {},
      h("button.primary", {}, "Compare"),
      h("button", { type: "button", onclick: () => show(right, left) }, "Swap"),
    ),
  );
  const result = h("div.stack");
  main.append(h("div.stack", {}, h("h1", {}, "What differs"), form, result));

  // A diff is dear and seldom changes, so it is read once for each pair.
  let [typed, drawn] = [null, null];
  keepDrawing(main, async () => {
    const pair = { left: setting("left"), right: setting("right") };
    const key = JSON.stringify(pair);
    if (key !== typed) [left.value, right.value, typed] = [pair.left, pair.right, key];
    if (key === drawn) return;
    document.title = `${pair.left && pair.right ? `${pair.left} and ${pair.right}` : "What differs"} · trainonce`;
    result.replaceChildren(...(await comparison(pair)));
    drawn = key;
  });
}

function picker(side) {
  const names = h("datalist", { id: `${side}-names` });
  const suggest = async () => {
    const start = input.value.trim();
    const found = await get("/names", { start }).catch(() => []);
    const campaigns = start.includes("/") ? [] : await get("/names").catch(() => []);
    if (start !== input.value.trim()) return;
    const options = [
      ...campaigns.filter((name) => name.startsWith(start)).map((name) => `${name}/`),
      ...found.filter((name) => name.includes("/")),
    ];
    patch(
      names,
      options.map((name) => h("option", {}, name)),
    );
  };
  const input = h("input", {
    type: "text",
    list: names.id,
    required: true,
    maxlength: 500,
    placeholder: "CAMPAIGN/ARM",
    autocomplete: "off",
    spellcheck: "false",
    onfocus: suggest,
    oninput: suggest,
  });
  return { input, node: h("div", {}, field(SIDES[side], input), names) };
}

async function comparison(pair) {
  const how = "Name them above, or select two in a list of arms and press Compare.";
  if (!pair.left || !pair.right) return [h("div.card", {}, empty("Choose two arms", how))];
  try {
    const found = await get("/differences", pair);
    return [settings(found), code(found)];
  } catch (error) {
    if (![404, 422].includes(error.status)) throw error;
    return [h("div.card", { role: "alert" }, empty("These cannot be compared", error.message))];
  }
}

const remarks = (notes) => notes.map((note) => h("p.muted", {}, note));

function settings(found) {
  const side = (name) => ({
    title: name === "left" ? "Left" : "Right",
    class: "wraps",
    heading: h("th.wraps", { scope: "col" }, linkTo(found[name])),
    cell: (row) => (row[name] === null ? h("span.muted", {}, "not set") : h("code", {}, row[name])),
  });
  const key = (row) => [h("span.name", {}, row.key), row.science && h("small.muted", {}, " science")];
  const columns = [{ title: "Setting", class: "wraps", bare: true, cell: key }, side("left"), side("right")];
  const content = found.settings.length
    ? table("Settings", columns, found.settings, (row) => row.key, "side-by-side")
    : empty("No setting differs");
  return card("Settings", null, remarks(found.notes), content);
}

function code({ left, right, code: { same, files, notes } }) {
  const key = h("p.sides", {}, h("span.removed", {}, "− ", linkTo(left)), h("span.added", {}, "+ ", linkTo(right)));
  return card(
    "Code",
    files.length > 0 && h("span.muted", {}, plural(files.length, "file")),
    files.length ? key : same ? empty("The code is the same") : h("p", {}, badge("warning", "The code differs")),
    remarks(notes),
    files.map(file),
  );
}

function file({ path, change: how, diff, remark }, index) {
  const title = [h("code", {}, path), " ", h("span.muted", {}, CHANGES[how], remark && `. ${remark}`)];
  if (!diff.length) return h("div.file", {}, title);
  const line = (text) => h({ "+": "ins", "-": "del", "@": "b" }[text[0]] ?? "span", {}, `${text}\n`);
  return h("details", { open: index < OPEN_AT_FIRST }, h("summary", {}, title), h("pre.diff", {}, diff.map(line)));
}
