// Which verbs fit an arm, and their buttons. The few that it most likely needs are up front, and the rest behind More.

import { branch, isUsable, rollBack, verify } from "./checkpoint-verbs.js";
import { named, openDialog } from "./dialog.js";
import { h } from "./dom.js";
import { whole } from "./format.js";
import { canMove, move } from "./move-verb.js";
import { amend, cancel, restart, resume } from "./run-verbs.js";
import { archive, note, remove, rename, tag, unarchive } from "./tidy-verbs.js";

const errands = (arm) => [arm.after?.state, ...Object.keys(arm.evaluations ?? {})];
const isMoving = (arm) =>
  [arm.state, ...errands(arm)].some((state) => ["queued", "running", "stopping"].includes(state));
const isHere = (arm) => arm.state !== "handed_off";
const isStopped = (arm) =>
  [arm.state, ...errands(arm)].some((state) => ["held", "cancelled", "failed"].includes(state));
const hasTrained = (arm) => isHere(arm) && (arm.checkpoints ? arm.checkpoints.length > 0 : arm.update > 0);
const always = () => true;

// `front` says when it is a button for one arm, and `inBar` whether it is one for a selection.
const VERBS = [
  { label: "Amend", open: amend, fits: isHere, front: always, does: "Change its settings, and keep its checkpoints" },
  { label: "Resume", open: resume, fits: (arm) => isHere(arm) && isStopped(arm), front: always, inBar: true },
  { label: "Cancel", open: cancel, fits: (arm) => isMoving(arm) || arm.state === "held", front: always, inBar: true },
  { label: "Move", open: move, fits: canMove, front: always, does: "Take it to another cluster" },
  { label: "Branch", open: branch, fits: hasTrained, does: "Begin a new arm at a checkpoint" },
  { label: "Roll back", open: rollBack, fits: hasTrained, does: "Go on from an earlier checkpoint" },
  { label: "Restart", open: restart, fits: isHere, does: "Begin again from zero" },
  { label: "Verify", open: verify, fits: hasTrained, does: "Check that its checkpoints are whole" },
  { label: "Tag", open: tag, fits: always, inBar: true, does: "Add or remove tags" },
  { label: "Annotate", open: note, fits: always, does: "Write its note" },
  {
    label: "Rename",
    open: rename,
    fits: (arm) => isHere(arm) && !isMoving(arm),
    alone: true,
    does: "Give it another name",
  },
  {
    label: "Archive",
    open: archive,
    fits: (arm) => !arm.archived && !isMoving(arm),
    front: (arm) => Boolean(arm.next_step),
    inBar: true,
    does: "Hide it, and keep its files",
  },
  { label: "Unarchive", open: unarchive, fits: (arm) => arm.archived, front: always, inBar: true },
  { label: "Delete", open: remove, fits: (arm) => !isMoving(arm), does: "Remove it and its files for good" },
];

export const actionButtons = (arm) => buttons([arm], arm.name, (verb) => verb.front?.(arm));
export const selectionButtons = (arms) => buttons(arms, "the selection", (verb) => verb.inBar);

function buttons(arms, whose, isUpFront) {
  const fitting = VERBS.filter((verb) => arms.some(verb.fits) && !(verb.alone && arms.length > 1));
  const rest = fitting.filter((verb) => !isUpFront(verb));
  const more = { type: "button", "aria-label": `More for ${whose}`, "aria-haspopup": "dialog" };
  return h(
    "div.row.close.writes",
    {},
    fitting.filter(isUpFront).map((verb) => button(verb.label, whose, () => verb.open(arms))),
    h("button", { ...more, onclick: () => openMenu(arms, whose, rest) }, "More…"),
  );
}

const button = (label, whose, onclick) =>
  h("button", { type: "button", "aria-label": `${label} ${whose}`, onclick }, label);

function openMenu(arms, whose, verbs) {
  const item = (verb) =>
    h(
      "li",
      {},
      button(verb.label, whose, () => (menu.close(), verb.open(arms))),
      h("span.muted", {}, verb.does),
    );
  const back = h("button", { type: "button", onclick: () => menu.close() }, "Go back");
  const menu = openDialog(`More for ${named(arms)}`, h("ul.menu", {}, verbs.map(item)), h("div.row.end", {}, back));
  menu.setAttribute("closedby", "any");
}

export function checkpointButtons(arm, checkpoint) {
  if (!isHere(arm) || !isUsable(checkpoint)) return null;
  const update = `update ${whole(checkpoint.update)}`;
  return h(
    "div.row.close.writes.small-buttons",
    {},
    button("Roll back", `to ${update}`, () => rollBack([arm], checkpoint.update)),
    button("Branch", `from ${update}`, () => branch([arm], checkpoint.update)),
  );
}
