// The verbs of checkpoints: roll back, branch and verify. Each takes a list of arms.

import { armPath, get, post } from "./api.js";
import { ask, fullName, named, say } from "./dialog.js";
import { h } from "./dom.js";
import { plural, whole } from "./format.js";
import { CONTROLS } from "./messages.js";
import { changeArm } from "./run-verbs.js";
import { acceptField, changesField, checkField, duplicateField, textField } from "./verb-fields.js";
import { badge, field, table } from "./widgets.js";

const MOST_ARMS = 100;

export const isUsable = (checkpoint) => checkpoint.status === "valid";

/** A verb that needs the arms' details, and a field to choose a checkpoint that all of them have. */
const atACheckpoint =
  (open, isUsual = () => true) =>
  async (arms, chosen) => {
    if (arms.length > MOST_ARMS) return say(`That takes up to ${MOST_ARMS} arms at once. Select fewer.`, true);
    const detailed = async (arm) => (arm.checkpoints ? arm : { ...arm, ...(await get(armPath(arm))) });
    const details = await Promise.all(arms.map(detailed)).catch((error) => say(error.message, true));
    if (!details || document.querySelector("dialog[open]")) return;
    const updates = details
      .map((arm) => [...new Set(arm.checkpoints.filter(isUsable).map((each) => each.update))])
      .reduce((shared, own) => shared.filter((update) => own.includes(update)))
      .sort((a, b) => b - a);
    const none = arms.length > 1 ? "have no valid checkpoint of the same update" : "has no valid checkpoint";
    if (!updates.length) return say(`${named(arms)} ${none}.`, true);
    const options = updates.map((update) => h("option", { value: update }, `Update ${whole(update)}`));
    const input = h(
      "select",
      { value: chosen ?? updates.find((update) => isUsual(update, details)) ?? updates[0] },
      options,
    );
    const node = field("Checkpoint", input, arms.length > 1 && "Of those that all these arms have.");
    open(details, { input, node, value: () => Number(input.value) });
  };

const usesTheTrainer = (arm) => arm.command === null;

export const rollBack = atACheckpoint(
  (arms, checkpoint) => {
    const [changes, accept, duplicate] = [changesField("params.lr=1e-4"), acceptField(), duplicateField()];
    const hint = "FIRST-LAST, after the checkpoint. Later batches move up.";
    const skip = textField(CONTROLS.skip, hint, { maxlength: 40, pattern: "\\s*\\d+\\s*(-\\s*\\d+\\s*)?" });
    const what = "It stops without a save, and goes on from the checkpoint. Nothing undoes that.";
    const send = async (arm, dry_run) => {
      const to = checkpoint.value();
      const body = {
        to,
        set: changes.value(),
        accept: accept.value(),
        duplicate: duplicate.value(),
        skip: skip.value(),
      };
      const result = await changeArm(arm, "rollback", { ...body, dry_run });
      if (dry_run) result.notes.unshift(...losses(arm, to));
      return result;
    };
    ask(arms, {
      verb: "Roll back",
      fields: [
        h("p", {}, what),
        checkpoint.node,
        changes.node,
        accept.node,
        arms.every(usesTheTrainer) && skip.node,
        duplicate.node,
      ],
      previews: () => true,
      refused: duplicate.refused,
      send,
    });
  },
  (update, arms) => arms.every((arm) => arm.state !== "completed" || update < arm.update),
);

function losses(arm, to) {
  const later = arm.checkpoints.filter((each) => isUsable(each) && each.update > to);
  return [
    arm.update > to && `The updates after ${whole(to)}, up to ${whole(arm.update)} so far, leave the curve.`,
    later.length > 0 && `It sets aside ${plural(later.length, "later checkpoint")}.`,
  ].filter(Boolean);
}

export const branch = atACheckpoint((arms, checkpoint) => {
  const single = arms.length === 1;
  const attributes = { required: true, pattern: ".*\\S.*", maxlength: 200, autofocus: true };
  const name = single
    ? textField("Name", "Of the new arm, in the same campaign.", {
        ...attributes,
        placeholder: `${arms[0].name}-cooldown`,
      })
    : textField("Suffix", "Each new arm is called as its parent is, with this added.", {
        ...attributes,
        placeholder: "-cooldown",
      });
  const example = arms.every(usesTheTrainer) ? "trainer.schedule.updates=20000" : "until=20000\nparams.lr=1e-4";
  const [changes, duplicate, hold] = [
    changesField(example),
    duplicateField(),
    checkField("Hold it until it is resumed"),
  ];
  const fingerprints = new Map();
  const send = async (arm, dry_run) => {
    const plan = await post(`${armPath(arm)}/branches`, {
      name: single ? name.value() : arm.name + name.value().replace(/^(?=[\p{L}\p{N}])/u, "-"),
      update: checkpoint.value(),
      set: changes.value(),
      hold: hold.value(),
      duplicate: duplicate.value(),
      confirm: dry_run ? null : fingerprints.get(arm),
      dry_run,
    });
    fingerprints.set(arm, plan.fingerprint);
    return dry_run ? planned(plan.arms[0], checkpoint.value()) : recorded(plan.arms[0]);
  };
  const what = "A new arm begins at the checkpoint, with its parent's settings and today's code. The parent goes on.";
  ask(arms, {
    verb: "Branch",
    fields: [h("p", {}, what), name.node, checkpoint.node, changes.node, duplicate.node, hold.node],
    previews: () => true,
    refused: duplicate.refused,
    send,
  });
});

function planned(arm, origin) {
  if (!arm.new) return { message: `${fullName(arm)} is that branch already.`, unchanged: true };
  const span = `from update ${whole(origin)} ${arm.until ? `to ${whole(arm.until)}` : "on"}`;
  return { message: `${fullName(arm)} will train ${span}, on ${arm.cluster}: ${arm.resources}.`, notes: arm.notes };
}

const recorded = (arm) => ({
  message: `${fullName(arm)} is ${arm.state}.${arm.code ? ` ${arm.reason}` : ""}`,
  link: h("a", { href: armPath(arm) }, `Open ${arm.name}`),
  unchanged: !arm.new,
});

export function verify(arms) {
  const quick = checkField("Be quick, and compare only the files' sizes");
  const findings = (each) => [...each.problems, ...each.warnings].map((finding) => h("div", {}, finding));
  const columns = [
    { title: "Update", cell: (each) => whole(each.update) },
    { title: "Verdict", bare: true, cell: (each) => badge(each.status) },
    { title: "Findings", class: "wraps", bare: true, cell: findings },
  ];
  const send = async (arm) => {
    const found = await post(`${armPath(arm)}/verify?quick=${quick.value()}`);
    if (!found.length) return { message: "It has no checkpoint to verify.", bad: "no checkpoint" };
    const valid = found.filter(isUsable).length;
    return {
      message: `Valid: ${whole(valid)} of ${plural(found.length, "checkpoint")}.`,
      bad: valid < found.length && "not all valid",
      detail: table(`Verdicts on ${fullName(arm)}`, columns, found.toReversed(), (each) => each.path),
    };
  };
  const what = "Every byte of each checkpoint is read, which may take minutes. Nothing is changed.";
  ask(arms, { verb: "Verify", fields: [h("p", {}, what), quick.node], reports: true, send });
}
