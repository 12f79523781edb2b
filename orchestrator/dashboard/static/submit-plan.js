// A submit's plan, before it is confirmed and after.

import { armPath, campaignPath } from "./api.js";
import { h } from "./dom.js";
import { hours, minute, plural, size, whole } from "./format.js";
import { prose } from "./messages.js";
import { badge, card, facts, table } from "./widgets.js";

const SHOWN = 200;
const VALUES_SHOWN = 12;
const ACTIONS = { amend: "apply the settings", accept: "go on from the checkpoint", restart: "begin from zero" };

export const toDo = (plan) => plan.arms.filter((arm) => arm.new || arm.action);
const partly = (arms) => arms.length > SHOWN && `, the first ${SHOWN} shown`;

export function planCard(plan, hold, confirm) {
  const fresh = toDo(plan);
  const action = (arm) =>
    arm.new ? (hold ? "hold" : "queue") : (ACTIONS[arm.action] ?? badge(arm.state, `already ${arm.state}`));
  const columns = [
    { title: "Arm", class: "wraps", bare: true, cell: (arm) => h("span.name", {}, arm.name) },
    { title: "Action", bare: true, cell: action },
    { title: "Until", class: "number", cell: (arm) => whole(arm.until) },
    ...expected(plan.arms),
    { title: "Resources", class: "wraps", bare: true, cell: (arm) => `${arm.cluster}: ${arm.resources}` },
  ];
  const verb = fresh.some((arm) => arm.action) ? "Apply to" : hold ? "Record" : "Queue";
  const go = h("button.primary", { type: "button", onclick: confirm }, `${verb} ${plural(fresh.length, "arm")}`);
  const scripted = fresh.find((arm) => arm.script);
  return card(
    "The plan",
    h("span.muted", {}, `${plan.campaign}: ${plural(plan.arms.length, "arm")}`, partly(plan.arms)),
    outlay(plan),
    table("The plan", columns, plan.arms.slice(0, SHOWN), (arm) => arm.name, "tall"),
    remarks(plan, (arm) => [...promises(arm), ...arm.notes]),
    scripted && h("details", {}, h("summary", {}, `The job script of ${scripted.name}`), h("pre", {}, scripted.script)),
    h("div.row.end", {}, fresh.length ? go : "Nothing is new, so nothing would be queued."),
  );
}

/** `names` are the arms that the plan had something to do for. */
export function doneCard(plan, names, preface) {
  const wanted = new Set(names);
  const arms = plan.arms.filter((arm) => wanted.has(arm.name));
  const columns = [
    {
      title: "Arm",
      class: "wraps",
      bare: true,
      cell: (arm) => h("a.name", { href: armPath(arm) }, arm.name),
    },
    { title: "State", bare: true, cell: (arm) => arm.state && badge(arm.state) },
    ...expected(arms),
    { title: "Reason", class: "wraps", bare: true, cell: (arm) => prose(arm.reason) },
  ];
  const states = [...Map.groupBy(arms, (arm) => arm.state)].map(([state, some]) => `${whole(some.length)} ${state}`);
  return card(
    `Submitted ${plural(arms.length, "arm")}`,
    h("span.muted", {}, states.join(", "), partly(arms)),
    preface && h("p", {}, preface),
    table("Submitted arms", columns, arms.slice(0, SHOWN), (arm) => arm.name, "tall"),
    remarks(plan, (arm) => arm.notes),
    h("div.row.end", {}, h("a.button.primary", { href: campaignPath(plan.campaign) }, "Open the campaign")),
  );
}

function expected(arms) {
  return Object.entries({ "Expected start": "expected_start", "Expected finish": "expected_finish" })
    .filter(([, field]) => arms.some((arm) => arm[field]))
    .map(([title, field]) => ({ title, cell: (arm) => minute(arm[field]) }));
}

function outlay(plan) {
  const varies = Object.entries(plan.varies).map(([key, values]) => {
    const more = values.length > VALUES_SHOWN && ` and ${whole(values.length - VALUES_SHOWN)} more`;
    return h("div", {}, h("code", {}, key), `: ${values.slice(0, VALUES_SHOWN).join(", ")}`, more);
  });
  return facts([
    ["Varies", varies.length > 0 && varies],
    ["GPU hours", plan.gpu_hours && `${hours(plan.gpu_hours)}, for one job of each new arm`],
    ["Budget", plan.max_gpu_hours && `${hours(plan.max_gpu_hours)} GPU hours`],
    ["Space", plan.space && `About ${size(plan.space)} of checkpoints`],
  ]);
}

function promises(arm) {
  const named = (some) => some.map((each) => each.name).join("; ");
  const byNote = Map.groupBy(arm.new ? arm.promises : [], (each) => each.holds || each.note);
  return [...byNote].map(([note, some]) =>
    note === true ? `Promised: ${named(some)}.` : `Not promised: ${named(some)} (${note}).`,
  );
}

/** Each once, with the arms that it is about, unless that is all of them. */
function remarks(plan, about) {
  const all = plan.arms.flatMap((arm) => about(arm).map((remark) => ({ remark, name: arm.name })));
  const whose = (arms) =>
    arms.length < plan.arms.length &&
    h("strong", {}, `${arms.length > 3 ? plural(arms.length, "arm") : arms.map((arm) => arm.name).join(", ")}: `);
  const grouped = [...Map.groupBy(all, (each) => each.remark)].slice(0, SHOWN);
  return [
    plan.notes.map((note) => h("p", {}, prose(note))),
    grouped.map(([remark, arms]) => h("p", {}, whose(arms), prose(remark))),
  ];
}
