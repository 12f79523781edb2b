// The tables of the arm page.

import { checkpointButtons } from "./actions.js";
import { h } from "./dom.js";
import { duration, moment, number, pace, plural, size, text, whole } from "./format.js";
import { change, setting } from "./view.js";
import { prose } from "./messages.js";
import { badge, card, empty, facts, table, toggle } from "./widgets.js";

const code = (value) => text(value) && h("code", {}, text(value));
const pairs = (mapping) => Object.entries(mapping).map(([name, value]) => [name, code(value)]);

function shapeOf({ differs }) {
  const lines = Object.entries(differs).map(([name, value]) => h("div", {}, `${name} ${text(value)}`));
  return lines.length ? lines : "its own";
}

export function shapes(arm) {
  if (!arm.shapes.length) return h("div");
  const columns = [
    { title: "Shape", bare: true, cell: shapeOf },
    { title: "Won", class: "number", cell: (each) => whole(each.won) },
    { title: "Pace", class: "number", cell: (each) => pace(each.pace) },
    { title: "Dropped", class: "wraps", cell: (each) => each.dropped && prose(each.dropped) },
  ];
  const aside = h("span.muted", {}, "The pace is the time for one update");
  return card(
    "Shapes",
    aside,
    table("Shapes", columns, arm.shapes, (each) => each.number),
  );
}

export function allocations(arm, attempt) {
  const shaped = arm.shapes.length > 0 || attempt.allocations.some((each) => Object.keys(each.differs).length);
  const isWithdrawn = (each) => shaped && each.outcome === "unused" && !each.started_at;
  const running = attempt.allocations.some((each) => each.started_at && !each.outcome);
  const state = (each) => each.outcome ?? (each.started_at ? "running" : running ? "standby" : "queued");
  const updates = (each) =>
    each.purpose === "after"
      ? "after"
      : each.first_update && [
          `${whole(each.first_update)}–${whole(each.last_update)}`,
          each.redone > 0 && h("div.muted", {}, ` (${whole(each.redone)} not kept)`),
        ];
  const reason = (each) =>
    each.reason ?? (!each.started_at && each.scheduler_reason && `The scheduler says: ${each.scheduler_reason}`);
  const columns = [
    { title: "No.", cell: (each) => each.number },
    { title: "Job", cell: (each) => [each.job_id, each.in_place && h("div.muted", {}, " (in place)")] },
    ...(shaped ? [{ title: "Shape", cell: (each) => each.purpose === "train" && shapeOf(each) }] : []),
    { title: "Outcome", bare: true, cell: (each) => badge(state(each)) },
    {
      title: "Nodes",
      cell: (each) =>
        each.nodes &&
        h("span", { title: each.nodes }, each.nodes.length > 24 ? `${each.nodes.slice(0, 23)}…` : each.nodes),
    },
    { title: "Updates", cell: updates },
    { title: "Started", cell: (each) => moment(each.started_at) },
    { title: "Waited", class: "number", cell: (each) => duration(each.waited) },
    { title: "Ran", class: "number", cell: (each) => duration(each.ran) },
    { title: "Pace", class: "number", cell: (each) => pace(each.pace) },
    { title: "Reason", class: "wraps", bare: true, cell: (each) => prose(reason(each) || "") },
  ];
  const [withdrawn, all] = [attempt.allocations.filter(isWithdrawn).length, Boolean(setting("withdrawn"))];
  const rows = attempt.allocations.filter((each) => all || !isWithdrawn(each)).toReversed();
  const content = rows.length
    ? table("Allocations", columns, rows, (each) => each.number, "tall")
    : empty("No job has been queued");
  const aside = h(
    "span.row",
    {},
    withdrawn > 0 &&
      toggle(`Show ${plural(withdrawn, "job")} that never started`, all, (on) => change({ withdrawn: on && "1" })),
    arm.attempts.length > 1 && h("span.muted", {}, `Of attempt ${attempt.number}`),
  );
  return card("Allocations", aside, content);
}

export function evaluations(attempt) {
  if (!attempt.evaluations.length) return h("div");
  const figures = (each) => Object.entries(each.metrics).map(([name, value]) => `${name} ${number(value)}`);
  const showLog = ({ update }) => {
    change({ evaluation: update });
    document.querySelector("section[aria-label=Logs]").scrollIntoView();
  };
  const columns = [
    { title: "Update", cell: (each) => whole(each.update) },
    { title: "Job", cell: (each) => each.job_id },
    { title: "State", bare: true, cell: (each) => badge(each.state) },
    {
      title: "Result",
      class: "wraps",
      bare: true,
      cell: (each) => [figures(each).join(", ") || prose(each.reason), !each.counts && " (does not count)"],
    },
    {
      title: "",
      bare: true,
      cell: (each) =>
        each.job_id &&
        h(
          "button.link",
          { type: "button", "aria-label": `Log of evaluation ${each.update}`, onclick: () => showLog(each) },
          "Log",
        ),
    },
  ];
  const rows = attempt.evaluations.toReversed();
  return card(
    "Evaluations",
    null,
    table("Evaluations", columns, rows, (each) => `${each.update} ${each.job_id}`, "tall"),
  );
}

export function checkpoints(arm) {
  const where = (each) => [
    h("code", { title: each.path }, each.path.replace(`${arm.output}/`, "").replace(/^.*\/(?=quarantine\/)/, "")),
    each.problems.map((problem) => h("div", {}, problem)),
  ];
  const columns = [
    { title: "Update", cell: (each) => whole(each.update) },
    { title: "Verdict", bare: true, cell: (each) => badge(each.status) },
    { title: "Size", class: "number", cell: (each) => size(each.size) },
    { title: "Where", class: "wraps", bare: true, cell: where },
    { title: "", bare: true, cell: (each) => checkpointButtons(arm, each) },
  ];
  const rows = arm.checkpoints.toReversed();
  const content = rows.length
    ? table("Checkpoints", columns, rows, (each) => each.path, "tall")
    : empty("Nothing is saved yet");
  return card(
    "Checkpoints",
    arm.attempts.length > 1 && h("span.muted", {}, `Of attempt ${arm.attempts.length}`),
    content,
  );
}

export function contract(attempt, checks) {
  const terms = { ...attempt.contract, science: attempt.contract.science?.slice(0, 12) };
  const verdict = ({ message }) =>
    message.startsWith("Boundary check passed")
      ? badge("valid", "passed")
      : message.startsWith("Boundary check failed")
        ? badge("failed")
        : badge("warning", "note");
  const columns = [
    { title: "Allocation", cell: (each) => each.allocation },
    { title: "Result", bare: true, cell: verdict },
    {
      title: "Finding",
      class: "wraps",
      bare: true,
      cell: (each) => each.message.replace(/^Boundary check \w+[:.] (.)/, (_, first) => first.toUpperCase()),
    },
  ];
  return card(
    "Contract and boundary checks",
    null,
    terms.science ? facts(pairs(terms)) : h("p.muted", {}, "The contract is fixed when training begins."),
    h("h3", {}, "Boundary checks"),
    checks.length
      ? table("Boundary checks", columns, checks.toReversed(), (each) => each.id, "tall")
      : h("p.muted", {}, "No resume has been checked yet."),
  );
}

export function events(told) {
  const asked = Number(setting("events", 100));
  const by = (each) => each.by && !each.message.includes(each.by) && h("span.muted", {}, ` (${each.by})`);
  const columns = [
    { title: "Time", bare: true, cell: (each) => h("span.muted", {}, moment(each.time)) },
    { title: "Allocation", cell: (each) => each.allocation },
    { title: "Event", class: "wraps", bare: true, cell: (each) => [prose(each.message), by(each)] },
  ];
  const earlier =
    told.length >= asked &&
    asked < 10_000 &&
    h(
      "button",
      { type: "button", onclick: () => change({ events: Math.min(10_000, asked * 10) }) },
      "Show earlier ones",
    );
  return card(
    "Events",
    earlier,
    table(
      "Events",
      columns,
      told.toSorted((a, b) => Date.parse(b.time) - Date.parse(a.time) || b.id - a.id),
      (each) => each.id,
      "tall",
    ),
  );
}

export function settings(arm) {
  const resources = Object.entries(arm.resources)
    .filter(([name, value]) => name !== "alternatives" && value && value.length !== 0)
    .map(([name, value]) => `${name} ${text(value)}`);
  const section = (title, mapping) => Object.keys(mapping).length > 0 && [h("h3", {}, title), facts(pairs(mapping))];
  const general = [
    ["Command", arm.command ? code(arm.command) : "The built-in trainer"],
    ["Cluster", `${arm.cluster}: ${resources.join(", ")}`],
    ["Output", code(arm.output)],
    ["Digest", code(arm.digest.slice(0, 12))],
    ["Code", code(arm.code_digest?.slice(0, 12))],
    ["A duplicate", arm.duplicate_reason],
  ];
  return card(
    "Settings",
    null,
    facts(general),
    section("Params", { ...arm.params, seed: arm.seed }),
    section("Environment", arm.env),
  );
}
