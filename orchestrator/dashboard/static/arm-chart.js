// An arm's timeline, its metrics and the learning rate, above one another on one axis.

import { address, get } from "./api.js";
import { Chart } from "./chart.js";
import {
  controls,
  evaluationMarks,
  fromItsOrigin,
  heightAt,
  linesOf,
  lookOf,
  notFiniteMarks,
  originMark,
  placeOn,
  updateWindow,
  zoomToUpdates,
} from "./curves.js";
import { h, patch } from "./dom.js";
import { duration, number, whole } from "./format.js";
import { extent } from "./scales.js";
import { change, setting, settingList } from "./view.js";
import { card, choice, empty } from "./widgets.js";

export const PHASES = {
  queued: { colour: "var(--edge)", meaning: "Queued" },
  starting: { colour: "var(--warn)", meaning: "Starting up" },
  training: { colour: "var(--accent)", meaning: "Training" },
  saving: { colour: "var(--good)", meaning: "Saving" },
  redone: { colour: "var(--grey)", meaning: "Redone or lost" },
  other: { colour: "var(--violet)", meaning: "Other: stopping or stalled" },
};

const RATE = "lr";
const allOf = (curves) => curves.flatMap((curve) => [curve.counted, ...curve.redone]);
const ofAll = () => setting("attempt") === "all";

export class ArmChart {
  constructor(path) {
    this.path = path;
    this.chart = new Chart("The timeline and the curves", (range) => this.zoom(range));
    [this.options, this.note, this.csv] = [h("div"), h("div"), h("a.button", { download: true }, "Download CSV")];
    this.card = card("Timeline and curves", this.csv, this.options, this.chart.node, this.chart.legend, this.note);
  }

  /** Asks only if something has changed. */
  async fetch(arm, attempt) {
    const attempts = ofAll() ? arm.attempts : [attempt];
    this.names = [...new Set(attempts.flatMap((each) => each.metric_names))].sort();
    const known = (names) => [...new Set(names)].filter((name) => this.names.includes(name));
    const asked = known(settingList("metric"));
    this.metrics = asked.length ? asked : known(["loss", ...this.names]).slice(0, 1);
    const query = { metric: [...this.metrics, RATE], points: 1200, margins: true, ...updateWindow() };
    const mark = JSON.stringify([query, attempts.map((each) => each.number), arm.changed_at, arm.update]);
    if (mark === this.mark) return;
    const curvesOf = async ({ number }) =>
      (await get(`${this.path}/curves`, { ...query, attempt: number })).map((curve) => ({ ...curve, attempt: number }));
    [this.curves, this.mark] = [(await Promise.all(attempts.map(curvesOf))).flat(), mark];
  }

  draw(arm, attempt, timeline) {
    // A branch's curve has its parent's before it, which trained at another time.
    const byTime = (this.byTime = setting("x", arm.origin ? "update" : "time") !== "update");
    const nothing = !timeline.spans.length;
    const which = ofAll() ? { all_attempts: true } : { attempt: attempt.number };
    this.csv.href = address(`${this.path}/updates.csv`, { ...which, redone: true, ...updateWindow() });
    this.csv.hidden = !this.metrics.length;
    this.chart.node.hidden = this.options.hidden = nothing;
    patch(this.options, this.controls(arm, attempt));
    patch(
      this.note,
      nothing ? empty("Nothing has run yet", "The timeline begins when a job is queued.") : key(this.curves),
    );
    const panel = (metric, index) => {
      const curves = this.curves.filter((curve) => curve.metric === metric);
      const isRate = index === this.metrics.length;
      const drawn = curves.map((curve) => this.linesOf(curve, arm, isRate));
      const marks = curves.flatMap((curve, at) => [
        ...notFiniteMarks(curve, (series) => this.xOf(series)),
        ...(index ? [] : this.marksOn(drawn[at], curve, arm, timeline)),
      ]);
      const look = isRate ? { share: 6, title: "learning rate" } : { share: index ? 11 : 16, title: metric };
      return { ...look, log: !isRate && Boolean(setting("log")), lines: drawn.flat(), marks };
    };
    const panels = [
      byTime ? { share: 8, lanes: lanesInTime(timeline) } : { share: 4, lanes: lanesInUpdates(attempt, timeline) },
      ...[...new Set([...this.metrics, ...this.names.filter((name) => name === RATE)])].map(panel),
    ];
    this.chart.draw({
      height: 3 + panels.reduce((sum, each) => sum + each.share, 0),
      time: byTime,
      range: this.range() ?? (byTime ? fitted(attempt, timeline) : null),
      rules: boundaries(arm, attempt, byTime),
      panels,
      legend: ofAll() && arm.attempts.map((each) => lookOfAttempt(each.number)),
    });
  }

  controls(arm, attempt) {
    const reset = (settings) => change({ ...settings, time: "" });
    const axes = [
      ["time", "Time"],
      ["update", "Update"],
    ];
    const numbers = arm.attempts.map((each) => String(each.number));
    const choose = (number) => reset({ attempt: number, from: "", to: "", allocation: "" });
    return controls(
      this.names,
      this.metrics,
      reset,
      choice("Axis", axes, this.byTime ? "time" : "update", (x) => reset({ x })),
      numbers.length > 1 &&
        choice("Attempt", [...numbers, ["all", "All"]], ofAll() ? "all" : String(attempt.number), choose),
    );
  }

  xOf(series) {
    return this.byTime ? series.times : series.updates;
  }

  linesOf(curve, arm, isRate) {
    const plain = (series, look) => linesOf(series, this.xOf(series), { dots: false, width: 1, ...look }, 0);
    const grey = curve.redone.flatMap((series) =>
      plain(series, { name: "redone", colour: PHASES.redone.colour, dots: series.updates.length < 2 }),
    );
    const inherits = !this.byTime && curve.inherited.updates.length > 0;
    const own = inherits ? fromItsOrigin(curve) : curve.counted;
    const look = ofAll() ? lookOfAttempt(curve.attempt) : { colour: `var(--${isRate ? "violet" : "accent"})` };
    return [
      ...(inherits ? plain(curve.inherited, { name: arm.origin?.arm, colour: "var(--muted)" }) : []),
      ...grey,
      ...linesOf(own, this.xOf(own), look, isRate ? 0 : undefined),
    ];
  }

  /** Each at its own update or moment, which need not be one of the metric's. */
  marksOn(lines, curve, arm, timeline) {
    const saves = timeline.saves.filter((save) => save.attempt === curve.attempt);
    const saved = (update) => (this.byTime ? saves.findLast((save) => save.update === update)?.time : update);
    const own = lines.at(-1);
    const checkpoints = (curve.attempt === arm.attempts.length ? arm.checkpoints : []).map(({ update, status }) => {
      const valid = status === "valid";
      // The updates that led to an invalid checkpoint are among the redone ones, once it has been passed over.
      const carriers = [...lines.filter((line) => !valid && line.name === "redone"), own];
      const place = carriers.map((line) => placeOn(line, update)).find(Boolean);
      const look = valid ? { shape: "diamond", colour: "var(--good)" } : { shape: "cross", colour: "var(--bad)" };
      const said = [`${status} checkpoint ${whole(update)}`, ...scores(arm, curve, update)];
      return { ...(place ?? { x: saved(update), y: heightAt(own, saved(update)) }), said, ...look };
    });
    const evaluated = curve.evaluated.flatMap((update) =>
      evaluationMarks([update], own).map((mark) => ({ ...mark, said: [mark.said, ...scores(arm, curve, update)] })),
    );
    return [...checkpoints, ...evaluated, ...(this.byTime ? [] : originMark(curve.origin, own))];
  }

  /** What the user has dragged out or typed, if anything. */
  range() {
    const times = settingList("time").map(Number);
    if (this.byTime && times[0] < times[1]) return times;
    if (!setting("from") && !setting("to")) return null;
    const series = [...allOf(this.curves), ...(this.byTime ? [] : this.curves.map((curve) => curve.inherited))];
    const ends = extent(series.flatMap((each) => each.updates));
    if (!ends) return null;
    const [first, last] = [Number(setting("from", ends[0])), Number(setting("to", ends[1]))];
    if (!this.byTime) return [first, last];
    const within = series.flatMap((each) =>
      each.times.filter((_, at) => each.updates[at] >= first && each.updates[at] <= last),
    );
    return extent(within.length > 1 ? within : series.flatMap((each) => each.times));
  }

  /** On the clock, the points on either side of the range say which updates to fetch finer points for. */
  zoom(range) {
    if (!range) return change({ from: "", to: "", time: "" });
    if (!this.byTime) return zoomToUpdates(range);
    const near = allOf(this.curves).flatMap(({ times, updates }) =>
      updates.filter((_, at) => (times[at + 1] ?? times[at]) >= range[0] && (times[at - 1] ?? times[at]) <= range[1]),
    );
    const [from, to] = extent(near) ?? [];
    change({ from, to, time: [range[0], Math.max(range[1], range[0] + 0.01)].map((time) => time.toFixed(3)) });
  }
}

const lookOfAttempt = (number) => lookOf({ name: `attempt ${number}`, colour: number - 1 });

function scores(arm, curve, update) {
  const evaluation = arm.attempts[curve.attempt - 1].evaluations.find((each) => each.counts && each.update === update);
  return Object.entries(evaluation?.metrics ?? {})
    .slice(0, 6)
    .map(([name, value]) => `${name}: ${number(value)}`);
}

/** One attempt's time, with only the end of a long wait for its first job. */
function fitted(attempt, timeline) {
  const own = timeline.spans.filter((span) => span.attempt === attempt.number);
  const [began, end] = [own.find((span) => span.phase !== "queued")?.start, own.at(-1)?.end];
  const fits = !ofAll() && began !== undefined;
  return fits ? [Math.max(own[0].start, began - (end - began) / 5), end] : null;
}

function key([curve]) {
  if (!curve) return h("p.muted", {}, "No metric has been reported yet.");
  const sampled =
    curve.stride > 1 &&
    ` Each ${whole(curve.stride)} updates show as their lowest and highest; drag across the chart for more.`;
  return h(
    "p.muted",
    {},
    "Dotted lines mark where a chunk begins, ◆ a checkpoint that is kept, ✕ one that is invalid, ● an evaluation, and ▲ a value that is not finite. Grey updates were redone or lost.",
    curve.inherited.updates.length > 0 && " The curve before ■ is its parent's.",
    sampled,
  );
}

const lane = (name, spans) => ({ name, colour: PHASES[name].colour, spans });

function lanesInTime(timeline) {
  const span = (each) => ({
    ...each,
    said: `attempt ${each.attempt}, allocation ${each.allocation}: ${duration(each.end - each.start)}`,
  });
  return ["queued", "starting", "training", "saving", "redone", "other"].map((name) =>
    lane(name, timeline.spans.filter((each) => each.phase === name).map(span)),
  );
}

function lanesInUpdates(attempt, timeline) {
  const ran = attempt.allocations.filter((each) => each.first_update);
  const span = (each, start, end) =>
    end > start
      ? [{ start, end, said: `allocation ${each.number}: updates ${whole(start + 1)} to ${whole(end)}` }]
      : [];
  const saves = timeline.saves.filter((save) => save.attempt === attempt.number);
  return [
    lane(
      "training",
      ran.flatMap((each) => span(each, each.first_update - 1, each.last_update - each.redone)),
    ),
    lane(
      "saving",
      saves.map(({ update }) => ({ start: update, end: update, said: `update ${whole(update)}` })),
    ),
    lane(
      "redone",
      ran.flatMap((each) => span(each, each.last_update - each.redone, each.last_update)),
    ),
  ];
}

function boundaries(arm, attempt, byTime) {
  const began = (each) => Date.parse(each.started_at) / 1000;
  const later = attempt.allocations.filter((each) => each.first_update).slice(1);
  const chunks = later.map((each) => ({ x: byTime ? began(each) : each.first_update - 1 }));
  const attempts = byTime && arm.attempts.length > 1 ? arm.attempts : [];
  const firsts = attempts
    .map((each) => [each.number, each.allocations.find((one) => one.started_at)])
    .filter(([, first]) => first);
  return [...chunks, ...firsts.map(([number, first]) => ({ x: began(first), label: `attempt ${number}` }))];
}
