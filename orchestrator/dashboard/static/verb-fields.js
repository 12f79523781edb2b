// The fields that several verbs ask for. Each has its `node`, and a `value()` for the request.

import { h } from "./dom.js";
import { CONTROLS } from "./messages.js";
import { lines } from "./format.js";
import { field } from "./widgets.js";

const LONGEST_REASON = 1000;
const LONGEST_CHANGES = 100_000;

export function textField(label, hint, attributes) {
  const input = h("input", { type: "text", autocomplete: "off", ...attributes });
  return { input, node: field(label, input, hint), value: () => input.value.trim() || null };
}

export function checkField(label) {
  const input = h("input", { type: "checkbox" });
  return { input, node: h("label.check", {}, input, label), value: () => input.checked };
}

export function changesField(placeholder, attributes) {
  const input = h("textarea", { rows: 3, maxlength: LONGEST_CHANGES, spellcheck: "false", placeholder, ...attributes });
  const node = field(CONTROLS.changes, input, "One KEY=VALUE on each line.");
  return { input, node, value: () => lines(input.value) };
}

export const acceptField = () =>
  textField(CONTROLS.accept, "With one, it takes today's code, and its science may differ. It goes on record.", {
    maxlength: LONGEST_REASON,
  });

/** It appears once the service has found a twin. Give `refused` to the dialog. */
export function duplicateField() {
  const hint = "To train the same experiment again. It goes on record.";
  const reason = textField(CONTROLS.duplicate, hint, { maxlength: LONGEST_REASON });
  reason.node.hidden = true;
  const refused = (message) => {
    if (!message.includes("say why with --duplicate")) return;
    reason.node.hidden = false;
    reason.input.dataset.wanted = "";
  };
  return { ...reason, refused };
}
