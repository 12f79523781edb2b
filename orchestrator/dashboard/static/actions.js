// Cancel, resume and amend, each after a confirmation.

import { armPath, post } from "./api.js";
import { h, patch } from "./dom.js";
import { refresh } from "./live.js";
import { field } from "./widgets.js";

const MOVING = ["queued", "running", "stopping"];
export const lines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);

export function actionButtons(arm) {
  const button = (label, act) =>
    h("button", { type: "button", "aria-label": `${label} ${arm.name}`, onclick: () => act(arm) }, label);
  const stopped =
    ["held", "cancelled", "failed"].includes(arm.state) || ["failed", "cancelled"].includes(arm.after?.state);
  const moving = MOVING.includes(arm.state) || MOVING.includes(arm.after?.state);
  return h(
    "div.row.close.writes",
    {},
    button("Amend", amend),
    stopped && button("Resume", resume),
    (moving || arm.state === "held") && button("Cancel", cancel),
  );
}

export const checkpointButtons = (arm, checkpoint) => null;

function cancel(arm) {
  const now = h("input", { type: "checkbox" });
  const content = [
    h("p", {}, "A running job saves and stops, and the standby is removed. You can resume it later."),
    h("label.check", {}, now, "Do not wait for a save, and lose the updates since the last one"),
  ];
  confirm(`Cancel ${arm.campaign}/${arm.name}?`, content, "Cancel the arm", () =>
    post(`${armPath(arm)}/cancel`, { now: now.checked }),
  );
}

function resume(arm) {
  const what =
    arm.state === "completed"
      ? "Its `after` command runs again."
      : "A job is queued, and carries on from the newest valid checkpoint.";
  confirm(`Resume ${arm.campaign}/${arm.name}?`, h("p", {}, what), "Resume the arm", () =>
    post(`${armPath(arm)}/resume`),
  );
}

function amend(arm) {
  const advised = /`amend --set ([\w.]+=)/.exec(arm.reason)?.[1];
  const changes = h("textarea", {
    rows: 4,
    value: advised,
    placeholder: "resources.time=12h\nuntil=20000",
    spellcheck: "false",
    autofocus: true,
  });
  const reason = h("input", { type: "text" });
  const content = [
    field("Changes", changes, "One KEY=VALUE on each line. The arm keeps its checkpoints."),
    field(
      "Reason, to accept a change of code or science",
      reason,
      "With one, the arm also takes today's code. It goes on record.",
    ),
  ];
  changes.oninput = reason.oninput = () => (changes.required = !reason.value.trim());
  changes.required = true;
  const send = () => post(`${armPath(arm)}/amend`, { set: lines(changes.value), accept: reason.value.trim() || null });
  confirm(`Amend ${arm.campaign}/${arm.name}`, content, "Amend the arm", send);
}

/** If the service says no, the dialog stays open with its words, and with what was typed. */
function confirm(title, content, label, act) {
  const complaint = h("p.error", { role: "alert" });
  const go = h("button.primary", {}, label);
  const onsubmit = async (event) => {
    event.preventDefault();
    go.disabled = true;
    try {
      const change = await act();
      say([change.message, ...change.notes].join(" "), change.notes.length ? 60000 : 8000);
      dialog.close();
      refresh();
    } catch (error) {
      patch(complaint, error.message);
      go.disabled = false;
      (dialog.querySelector("textarea") ?? go).focus();
    }
  };
  const buttons = h(
    "div.row.close.end",
    {},
    h("button", { type: "button", onclick: () => dialog.close() }, "Go back"),
    go,
  );
  const dialog = h(
    "dialog",
    { "aria-label": title, onclose: () => dialog.remove() },
    h("form", { onsubmit }, h("h2", {}, title), content, complaint, buttons),
  );
  document.body.append(dialog);
  dialog.showModal();
}

let fading = 0;

function say(message, milliseconds) {
  const said = document.getElementById("said");
  patch(said, message);
  clearTimeout(fading);
  fading = setTimeout(() => patch(said), milliseconds);
}
