// The verbs that label, archive, rename and delete arms. Each takes a list of arms.

import { ApiError, armPath, campaignPath, get, post } from "./api.js";
import { ask, fullName } from "./dialog.js";
import { h } from "./dom.js";
import { size, whole, words } from "./format.js";
import { changeArm } from "./run-verbs.js";
import { checkField, textField } from "./verb-fields.js";
import { field } from "./widgets.js";

const LONGEST_NOTE = 4000;
const LONGEST_TAGS = 6500; // an arm may have 100, of 64 characters each

const isOnView = (arm) => decodeURIComponent(location.pathname).replace(/\/$/, "") === decodeURIComponent(armPath(arm));

/** For the selection, which should not hold on to it. */
const leftTheLists = (arm) => dispatchEvent(new CustomEvent("armleft", { detail: fullName(arm) }));

export function archive(arms) {
  const what = "It leaves the lists, and needs no more attention. Its files stay, and Unarchive brings it back.";
  const send = async (arm) => {
    const result = await changeArm(arm, "labels", { archived: true });
    leftTheLists(arm);
    return result;
  };
  ask(arms, { verb: "Archive", fields: h("p", {}, what), send });
}

export function unarchive(arms) {
  const fields = h("p", {}, "It comes back into the lists. Nothing is queued.");
  ask(arms, { verb: "Unarchive", fields, send: (arm) => changeArm(arm, "labels", { archived: false }) });
}

export function tag(arms) {
  const attributes = { maxlength: LONGEST_TAGS, autofocus: true, required: true, pattern: ".*[^\\s,].*" };
  const added = textField("Tags to add", "With spaces or commas between them.", attributes);
  const present = [...new Set(arms.flatMap((arm) => arm.tags))].sort();
  const boxes = present.map((name) => checkField(`Remove ${name}`));
  const removed = () => present.filter((_, index) => boxes[index].value());
  for (const { input } of boxes) input.oninput = () => (added.input.required = !removed().length);
  ask(arms, {
    verb: "Tag",
    fields: [added.node, boxes.map((box) => box.node)],
    send: (arm) => changeArm(arm, "labels", { add: added.value()?.match(/[^\s,]+/g) ?? [], remove: removed() }),
  });
}

export function note(arms) {
  const shared = arms.every((arm) => arm.note === arms[0].note);
  const text = h("textarea", { rows: 5, maxlength: LONGEST_NOTE, autofocus: true, value: shared ? arms[0].note : "" });
  const hint = shared ? "An empty one removes it." : "These arms have different notes, and this replaces them all.";
  ask(arms, {
    verb: "Annotate",
    fields: field("Note", text, hint),
    send: (arm) => changeArm(arm, "labels", { note: text.value.trim() }),
  });
}

export function rename(arms) {
  const attributes = { value: arms[0].name, required: true, pattern: ".*\\S.*", maxlength: 200, autofocus: true };
  const name = textField("New name", "Its directory moves with it, and its history and branches follow.", attributes);
  const send = async (arm) => {
    const change = await post(`${armPath(arm)}/rename`, { name: name.value() });
    if (change.changed) leftTheLists(arm);
    const goTo = change.changed && isOnView(arm) && armPath(change.arm) + location.search;
    return { message: change.message, notes: change.notes, goTo };
  };
  ask(arms, { verb: "Rename", fields: name.node, send });
  name.input.select();
}

/** All in one request where that can be, since a parent may go only along with a branch that waits for it. */
export function remove(arms) {
  ask(arms, {
    verb: "Delete",
    dangerous: true,
    fields: h("p", {}, "The checkpoints, logs and records are removed for good. Archive only hides an arm."),
    previews: () => true,
    together: deleteAll,
    send: async (arm, dryRun) => (await deleteAll([arm], dryRun))[0],
  });
}

async function deleteAll(arms, dryRun) {
  const names = arms.map(fullName);
  // Once `a` is gone, that name means `a-s1` and its like. So even the real request follows a look.
  let found = await post("/deletions", { names, dry_run: true });
  if (found.some((each) => !names.includes(fullName(each)))) throw new ApiError(404, "That arm is no longer there.");
  if (!dryRun) {
    found = await post("/deletions", { names });
    arms.forEach(leftTheLists);
  }
  const goTo = !dryRun && isOnView(arms[0]) && (await whatIsLeftOf(arms[0].campaign));
  const byName = new Map(found.map((each) => [fullName(each), each]));
  return names.map((name) => {
    const { size: bytes, directory, state, update, notes } = byName.get(name);
    const message = dryRun
      ? `Frees ${size(bytes)} in ${directory}. It is ${words(state)}, at update ${whole(update)}.`
      : `Deleted ${name}, which freed ${size(bytes)}.`;
    return { message, notes, goTo };
  });
}

async function whatIsLeftOf(campaign) {
  const known = await get("/names", { start: `${campaign}/` }).catch(() => []);
  return known.length ? campaignPath(campaign) : "/";
}
