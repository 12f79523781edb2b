// The verbs that stop an arm, carry it on, change it, or begin it again. Each takes a list of arms.

import { armPath, post } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { whole } from "./format.js";
import { CONTROLS, prose } from "./messages.js";
import { acceptField, changesField, checkField, duplicateField } from "./verb-fields.js";

/** For the routes that answer with a Change. */
export async function changeArm(arm, route, body) {
  const { changed, message, notes } = await post(`${armPath(arm)}/${route}`, body);
  return {
    message: body?.dry_run && changed ? `It will go on record as: ${message}` : message,
    notes,
    unchanged: !changed,
  };
}

export function cancel(arms) {
  const now = checkField("Do not wait for a save, and lose the updates since the last one");
  ask(arms, {
    verb: "Cancel",
    fields: [
      h("p", {}, "A running job saves and stops, and the standby is removed. You can resume it later."),
      now.node,
    ],
    send: (arm) => changeArm(arm, "cancel", { now: now.value() }),
  });
}

export function resume(arms) {
  const what = arms.every((arm) => arm.state === "completed")
    ? "An `after` command or an evaluation that failed or was cancelled runs again."
    : "A job is queued, and carries on from the newest valid checkpoint.";
  ask(arms, { verb: "Resume", fields: h("p", {}, prose(what)), send: (arm) => changeArm(arm, "resume") });
}

function advisedKey(arm) {
  const match = /`amend --set ([\w.]+)=/.exec(arm.reason) ?? /Amend (\w+\.\w+), then/.exec(arm.next_step);
  return match ? `${match[1]}=` : "";
}

export function amend(arms) {
  const advised = arms.every((arm) => advisedKey(arm) === advisedKey(arms[0])) ? advisedKey(arms[0]) : "";
  const changes = changesField("resources.time=12h\nuntil=20000", { value: advised, autofocus: true });
  const [accept, duplicate, environment] = [acceptField(), duplicateField(), checkField(CONTROLS.environment)];
  const check = () => {
    const nothing = !(changes.value().length || accept.value() || environment.value());
    // Sent as it is, our own suggestion would take that setting away.
    const unfinished =
      changes.value().includes(advised) && `Give ${advised.slice(0, -1)} a value, or remove that line.`;
    changes.input.setCustomValidity(unfinished || (nothing ? "Say what to change." : ""));
  };
  changes.input.oninput = accept.input.oninput = environment.input.oninput = check;
  check();
  ask(arms, {
    verb: "Amend",
    fields: [h("p", {}, "Its checkpoints are kept."), changes.node, accept.node, duplicate.node, environment.node],
    previews: () => Boolean(accept.value() || environment.value()),
    refused: duplicate.refused,
    send: (arm, dry_run) =>
      changeArm(arm, "amend", {
        set: changes.value(),
        accept: accept.value(),
        duplicate: duplicate.value(),
        environment: environment.value(),
        dry_run,
      }),
  });
  changes.input.setSelectionRange(advised.length, advised.length);
}

export function restart(arms) {
  const [changes, duplicate] = [changesField("params.lr=1e-4", { autofocus: true }), duplicateField()];
  const what = "A new attempt begins from zero, or a branch from its origin, with today's code. The old one is kept.";
  const send = async (arm, dry_run) => {
    const result = await changeArm(arm, "restart", { set: changes.value(), duplicate: duplicate.value(), dry_run });
    if (dry_run && arm.update) result.notes.unshift(`Its training up to update ${whole(arm.update)} no longer counts.`);
    return result;
  };
  ask(arms, {
    verb: "Restart",
    fields: [h("p", {}, what), changes.node, duplicate.node],
    previews: () => true,
    refused: duplicate.refused,
    send,
  });
}
