// Moving arms to another cluster.

import { armPath, post } from "./api.js";
import { clusters } from "./clusters.js";
import { ask, fullName } from "./dialog.js";
import { h } from "./dom.js";
import { duration, size } from "./format.js";
import { changesField, checkField, duplicateField, textField } from "./verb-fields.js";
import { field } from "./widgets.js";

/** One that is on its way may also be called back to where it is. */
const destinations = (arm) => clusters().filter(({ name }) => name !== arm.cluster || arm.moving_to);

export const canMove = (arm) => destinations(arm).length > 0 && (arm.state !== "handed_off" || Boolean(arm.moving_to));

export function move(arms) {
  const names = [...new Set(arms.flatMap(destinations).map(({ name }) => name))];
  const to = h(
    "select",
    { autofocus: true },
    names.map((name) => h("option", { value: name, selected: name === arms[0].moving_to }, name)),
  );
  const [changes, duplicate] = [changesField("resources.partition=gpu"), duplicateField()];
  const accept = textField("Why it goes on with another number of ranks", "Only if it does. It goes on record.", {
    maxlength: 1000,
  });
  const now = checkField("Do not wait for a save, and lose the updates since the last one");
  const what =
    "It trains on while the bulk is copied. Then it saves and stops, and is queued there. The move goes on if you " +
    "close this page.";
  const send = async (arm) => {
    const body = {
      to: to.value,
      set: changes.value(),
      accept: accept.value(),
      duplicate: duplicate.value(),
      now: now.value(),
    };
    const moved = await post(`${armPath(arm)}/move`, body);
    const copied = moved.copied_ahead + moved.copied_in_the_pause;
    const figures = copied ? ` ${size(copied)} were copied, and it paused for ${duration(moved.pause)}.` : "";
    const message = `${fullName(arm)} is on ${moved.arm.cluster}.${figures}`;
    return { message, notes: moved.notes, unchanged: !moved.changed };
  };
  const trains = (arm) => ["running", "stopping"].includes(arm.state);
  const waitingFirst = [...arms].sort((a, b) => trains(a) - trains(b)); // or each that leaves would let one start
  ask(waitingFirst, {
    verb: "Move",
    fields: [h("p", {}, what), field("To", to), changes.node, accept.node, duplicate.node, now.node],
    refused: duplicate.refused,
    send,
  });
}
