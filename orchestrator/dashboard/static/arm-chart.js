// An arm's timeline, one metric and the learning rate, above one another on one axis.

import { address, get } from "./api.js";
import { Chart } from "./chart.js";
import { chosenMetric, controls, linesOf, updateWindow } from "./curves.js";
import { h, patch } from "./dom.js";
import { duration, whole } from "./format.js";
import { change, setting } from "./view.js";
import { extent } from "./scales.js";
import { card, choice, empty } from "./widgets.js";

export const PHASES = {
  queued: { colour: "var(--edge)", meaning: "Queued" },
  starting: { colour: "var(--warn)", meaning: "Starting up" },
  training: { colour: "var(--accent)", meaning: "Training" },
  saving: { colour: "var(--good)", meaning: "Saving" },
  redone: { colour: "var(--grey)", meaning: "Redone or lost" },
  other: { colour: "var(--violet)", meaning: "Other: stopping or stalled" },
};

const byTime = () => setting("x") !== "update";
const xOf = (series) => (byTime() ? series.times : series.updates);
const allOf = (curves) => curves.flatMap((curve) => [curve.counted, ...curve.redone]);

export class ArmChart {
  constructor(path) {
    this.path = path;
    this.range = null; // that the user dragged out
    this.chart = new Chart("The timeline and the curves", (range) => this.zoom(range));
    [this.options, this.note, this.csv] = [h("div"), h("div"), h("a.button", { download: true }, "Download CSV")];
    this.card = card("Timeline and curves", this.csv, this.options, this.chart.node, this.note);
  }

  /** Asks only if something has changed. */
  async fetch(arm, attempt) {
    const query = {
      attempt: attempt.number,
      metric: [chosenMetric(attempt.metric_names), "lr"],
      points: 1200,
      ...updateWindow(),
    };
    const mark = JSON.stringify([query, arm.changed_at, arm.update]);
    if (mark !== this.mark) [this.curves, this.mark] = [await get(`${this.path}/curves`, query), mark];
  }

  draw(arm, attempt, timeline) {
    const reset = (settings) => {
      this.range = null;
      change(settings);
    };
    const metric = chosenMetric(attempt.metric_names);
    const axes = choice(
      "Axis",
      [
        ["", "Time"],
        ["update", "Update"],
      ],
      setting("x"),
      (x) => reset({ x }),
    );
    const numbers = arm.attempts.map((each) => String(each.number));
    const attempts =
      numbers.length > 1 &&
      choice(
        "Attempt",
        [...numbers, ["all", "All"]],
        setting("attempt") === "all" ? "all" : String(attempt.number),
        (number) => reset({ attempt: number, from: "", to: "", allocation: "" }),
      );
    const [main, rate] = [metric, "lr"].map((name) => this.curves.find((curve) => curve.metric === name));
    const nothing = !timeline.spans.length;
    this.csv.href = address(`${this.path}/updates.csv`, { attempt: attempt.number });
    this.csv.hidden = !metric;
    this.chart.node.hidden = this.options.hidden = nothing;
    this.chart.node.classList.toggle("lanes-only", !main);
    patch(this.options, controls(attempt.metric_names, reset, axes, attempts));
    patch(this.note, nothing ? empty("Nothing has run yet", "The timeline begins when a job is queued.") : key(main));
    const checkpoints = attempt === arm.attempts.at(-1) ? arm.checkpoints : [];
    const panels = [
      { share: byTime() ? 2.6 : 1.4, lanes: byTime() ? lanesInTime(timeline) : lanesInUpdates(attempt, timeline) },
      main && {
        share: 6,
        title: metric,
        log: Boolean(setting("log")),
        lines: lines(main, "accent"),
        marks: marks(main, checkpoints),
      },
      rate && rate !== main && { share: 2.2, title: "learning rate", lines: lines(rate, "violet", 0) },
    ];
    const windowed = (setting("from") || setting("to")) && extent(allOf(this.curves).flatMap(xOf));
    this.chart.draw({
      time: byTime(),
      range: this.range ?? (windowed || fitted(attempt, timeline)),
      rules: boundaries(arm, attempt),
      panels: panels.filter(Boolean),
    });
  }

  /** The points on either side of the range say which updates to fetch finer points for. */
  zoom(range) {
    this.range = range;
    const near = allOf(range ? this.curves : []).flatMap((series) => {
      const xs = xOf(series);
      return series.updates.filter(
        (_, index) => (xs[index + 1] ?? xs[index]) >= range[0] && (xs[index - 1] ?? xs[index]) <= range[1],
      );
    });
    const [from, to] = extent(near) ?? [];
    change({ from, to });
  }
}

/** One attempt's time, with only the end of a long wait for its first job. */
function fitted(attempt, timeline) {
  const own = timeline.spans.filter((span) => span.attempt === attempt.number);
  const [began, end] = [own.find((span) => span.phase !== "queued")?.start, own.at(-1)?.end];
  const fits = byTime() && setting("attempt") !== "all" && began !== undefined;
  return fits ? [Math.max(own[0].start, began - (end - began) / 5), end] : null;
}

function key(curve) {
  if (!curve) return h("p.muted", {}, "No metric has been reported yet.");
  const sampled =
    curve.stride > 1 &&
    ` Each ${whole(curve.stride)} updates show as their lowest and highest; drag across the chart for more.`;
  return h(
    "p.muted",
    {},
    "Dotted lines mark where a chunk begins, ◆ a checkpoint that is kept, ✕ one that is invalid, and ▲ a value that is not finite. Grey updates were redone or lost.",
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

function lines({ counted, redone }, tone, smoothing) {
  const grey = redone.flatMap((series) =>
    linesOf(series, xOf(series), { name: "redone", colour: PHASES.redone.colour, width: 1 }, 0),
  );
  return [...grey, ...linesOf(counted, xOf(counted), { colour: `var(--${tone})` }, smoothing)];
}

function marks(curve, checkpoints) {
  const saved = checkpoints.flatMap(({ update, status }) => {
    const valid = status === "valid";
    // The updates that led to an invalid checkpoint are among the redone ones, once it has been passed over.
    const holds = (series) => update >= series.updates[0] && update <= series.updates.at(-1);
    const series = [...(valid ? [] : curve.redone), curve.counted].find(holds);
    if (!series) return [];
    const index = series.updates.findIndex((each) => each >= update);
    const look = valid ? { shape: "diamond", colour: "var(--good)" } : { shape: "cross", colour: "var(--bad)" };
    return {
      x: byTime() ? series.times[index] : update,
      y: series.means[index],
      said: `${status} checkpoint ${whole(update)}`,
      ...look,
    };
  });
  const notFinite = allOf([curve]).flatMap((series) =>
    series.values.flatMap((value, index) =>
      value === null
        ? [
            {
              x: xOf(series)[index],
              y: null,
              shape: "triangle",
              colour: "var(--bad)",
              said: `update ${whole(series.updates[index])}: not finite`,
            },
          ]
        : [],
    ),
  );
  return [...saved, ...notFinite];
}

function boundaries(arm, attempt) {
  const began = (each) => Date.parse(each.started_at) / 1000;
  const later = attempt.allocations.filter((each) => each.first_update).slice(1);
  const chunks = later.map((each) => ({ x: byTime() ? began(each) : each.first_update - 1 }));
  const attempts = byTime() && arm.attempts.length > 1 ? arm.attempts : [];
  const firsts = attempts
    .map((each) => [each.number, each.allocations.find((one) => one.started_at)])
    .filter(([, first]) => first);
  return [...chunks, ...firsts.map(([number, first]) => ({ x: began(first), label: `attempt ${number}` }))];
}
