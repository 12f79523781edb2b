// An arm's timeline, one metric and the learning rate, above one another on one axis.

import { address, get } from "./api.js";
import { h, patch } from "./dom.js";
import { duration, whole } from "./format.js";
import { change, setting } from "./live.js";
import { axis, chosenMetric, colour, controls, curveTraces, metricAxis, plot, updateWindow } from "./plot.js";
import { card, choice, empty } from "./widgets.js";

export const PHASES = {
  queued: { colour: "edge", meaning: "Queued" },
  starting: { colour: "warn", meaning: "Starting up" },
  training: { colour: "accent", meaning: "Training" },
  saving: { colour: "good", meaning: "Saving" },
  redone: { colour: "grey", meaning: "Redone or lost" },
  other: { colour: "violet", meaning: "Stopping or stalled" },
};
const LANES = ["queued", "starting", "training", "saving", "redone"];

// Plotly knows no time zones, so times are shifted to local ones, and given as text: a number it would shift again.
const local = (seconds) => seconds * 1000 - new Date(seconds * 1000).getTimezoneOffset() * 60_000;
const fromAxis = (value) =>
  typeof value === "string"
    ? Date.parse(
        `${`${value} 00:00`
          .split(" ")
          .slice(0, 2)
          .join("T")
          .replace(/T(\d\d)$/, "T$1:00")}Z`,
      )
    : value;
const toAxis = (x) => (byTime() && x !== null ? new Date(x).toISOString().slice(0, -1).replace("T", " ") : x);
const byTime = () => setting("x") !== "update";
const xOf = (series) => (byTime() ? series.times.map(local) : series.updates);

export class ArmChart {
  constructor(path) {
    this.path = path;
    this.range = null; // that the user dragged out
    this.node = h("div.plot", {
      role: "img",
      "aria-label": "The timeline and the curves. The table of allocations and the CSV file hold the same.",
    });
    [this.options, this.note, this.csv] = [h("div"), h("div"), h("a.button", { download: true }, "Download CSV")];
    this.card = card("Timeline and curves", this.csv, this.options, this.node, this.note);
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
    return this.curves;
  }

  async draw(arm, attempt, timeline, curves) {
    const reset = (settings) => ((this.range = null), change(settings));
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
      choice("Attempt", numbers, String(attempt.number), (number) =>
        reset({ attempt: number, from: "", to: "", allocation: "" }),
      );
    this.csv.href = address(`${this.path}/updates.csv`, { attempt: attempt.number });
    this.node.hidden = this.options.hidden = !timeline.spans.length;
    this.csv.hidden = !metric;
    patch(this.options, controls(attempt.metric_names, reset, axes, attempts));
    const [main, rate] = [metric, "lr"].map((name) => curves.find((curve) => curve.metric === name));
    patch(
      this.note,
      this.node.hidden ? empty("Nothing has run yet", "The timeline begins when a job is queued.") : key(main, metric),
    );
    if (this.node.hidden) return;
    const withRate = rate && rate !== main;
    const traces = [
      ...lanes(attempt, timeline),
      ...(main
        ? [...lines(main, "y2", "accent"), ...marks(main, attempt === arm.attempts.at(-1) ? arm.checkpoints : [])]
        : []),
      ...(withRate ? lines(rate, "y3", "violet", false) : []),
    ];
    this.node.classList.toggle("short", !main);
    const layout = {
      xaxis: axis({
        type: byTime() ? "date" : "linear",
        anchor: withRate ? "y3" : main ? "y2" : "y",
        ...this.xRange(main),
        ...(byTime() ? {} : { title: { text: "update" }, tickformat: ",~r" }),
      }),
      yaxis: axis({
        domain: [main ? 0.8 : 0, 1],
        type: "category",
        categoryarray: LANES,
        range: [LANES.length - 0.4, -0.6],
        dtick: 1,
        fixedrange: true,
        showgrid: false,
      }),
      yaxis2: metricAxis(metric, { domain: [withRate ? 0.24 : 0, 0.77] }),
      yaxis3: metricAxis("lr", { domain: [0, 0.19], type: "linear", tickformat: ".1~e", rangemode: "tozero" }),
      ...boundaries(arm, attempt),
    };
    const placed = traces.map((trace) => ({ ...trace, x: trace.x.map(toAxis) }));
    await plot(this.node, placed, layout, (range) => this.zoom(range?.map(fromAxis)));
  }

  xRange(curve) {
    const xs = curve && (setting("from") || setting("to")) ? [curve.counted, ...curve.redone].flatMap(xOf) : [];
    const range = this.range ?? (xs.length > 1 && [Math.min(...xs), Math.max(...xs)]);
    return range ? { range: range.map(toAxis) } : { autorange: true };
  }

  /** The points on either side of the range say which updates to fetch finer points for. */
  zoom(range) {
    this.range = range;
    const all = range ? this.curves.flatMap((curve) => [curve.counted, ...curve.redone]) : [];
    const near = all.flatMap((series) => {
      const xs = xOf(series);
      return series.updates.filter(
        (_, index) => (xs[index + 1] ?? xs[index]) >= range[0] && (xs[index - 1] ?? xs[index]) <= range[1],
      );
    });
    change({ from: near.length && Math.min(...near), to: near.length && Math.max(...near) });
  }
}

function key(curve, metric) {
  if (!metric) return h("p.muted", {}, "No metric has been reported yet.");
  const sampled =
    curve?.stride > 1 &&
    ` Each ${whole(curve.stride)} updates show as their lowest and highest; drag across the chart for more.`;
  return h(
    "p.muted",
    {},
    "Dotted lines mark where a chunk begins, ◆ a checkpoint that is kept, and ✕ one that is invalid. Grey updates were redone or lost.",
    sampled,
  );
}

function lanes(attempt, timeline) {
  const ran = attempt.allocations.filter((each) => each.first_update);
  const span = (phase, each, start, end) => ({
    phase,
    start,
    end,
    said: `allocation ${each.number}: updates ${whole(start + 1)} to ${whole(end)}`,
  });
  const spans = byTime()
    ? timeline.spans.map((each) => ({
        ...each,
        start: local(each.start),
        end: local(each.end),
        said: `attempt ${each.attempt}, allocation ${each.allocation}: ${duration(each.end - each.start)}`,
      }))
    : [
        ...ran
          .map((each) => span("training", each, each.first_update - 1, each.last_update - each.redone))
          .filter((each) => each.end > each.start),
        ...ran
          .filter((each) => each.redone)
          .map((each) => span("redone", each, each.last_update - each.redone, each.last_update)),
        ...timeline.saves
          .filter((save) => save.attempt === attempt.number)
          .map(({ update }) => ({ phase: "saving", start: update, end: update, said: `update ${whole(update)}` })),
      ];
  return LANES.map((phase) => {
    const own = spans.filter((each) => each.phase === phase);
    const color = colour(PHASES[phase].colour);
    // The tick at each end keeps a save of seconds visible in a run of weeks.
    const marker = { symbol: "line-ns", size: 8.5, line: { width: 1, color } };
    const [x, y, text] = [
      (each) => [each.start, each.end, null],
      () => [phase, phase, null],
      (each) => [each.said, each.said, null],
    ].map((pick) => own.flatMap(pick));
    return {
      type: "scatter",
      mode: "lines+markers",
      name: phase,
      x,
      y,
      text,
      line: { width: 12, color },
      marker,
      hovertemplate: `${phase}<br>%{text}<extra></extra>`,
    };
  });
}

function lines(curve, yaxis, tone, smooth) {
  const hover = (what) => `update %{customdata:,}${what}: %{y:.4g}<extra></extra>`;
  const redone = curve.redone.flatMap((series) =>
    curveTraces(
      series,
      xOf(series),
      { color: colour("grey"), width: 1 },
      { yaxis, name: "redone updates", hovertemplate: hover(", redone") },
      false,
    ),
  );
  const { counted } = curve;
  const bad = xOf(counted).filter((_, index) => counted.values[index] === null);
  const notFinite = {
    type: "scatter",
    mode: "markers",
    x: bad,
    y: bad.map(() => "training"),
    marker: { symbol: "triangle-up", size: 9, color: colour("bad") },
    hovertemplate: "not finite<extra></extra>",
  };
  return [
    ...redone,
    ...curveTraces(
      counted,
      xOf(counted),
      { color: colour(tone) },
      { yaxis, name: "updates that count", hovertemplate: hover("") },
      smooth,
    ),
    ...(bad.length ? [notFinite] : []),
  ];
}

function marks({ counted }, checkpoints) {
  const xs = xOf(counted);
  return [
    ["valid", "diamond", "good"],
    ["invalid", "x", "bad"],
  ].map(([status, symbol, tone]) => {
    const inView = checkpoints.filter(
      (each) => each.status === status && each.update >= counted.updates[0] && each.update <= counted.updates.at(-1),
    );
    const places = inView.map((each) => counted.updates.findIndex((update) => update >= each.update));
    const [x, y] = [places.map((place) => xs[place]), places.map((place) => counted.means[place])];
    const marker = { symbol, size: 11, color: colour(tone), line: { width: 1.5, color: colour("card") } };
    const hovertemplate = `${status} checkpoint %{customdata:,}<extra></extra>`;
    return {
      type: "scatter",
      mode: "markers",
      yaxis: "y2",
      name: `${status} checkpoints`,
      x,
      y,
      marker,
      hovertemplate,
      customdata: inView.map((each) => each.update),
    };
  });
}

function boundaries(arm, attempt) {
  const began = (each) => local(Date.parse(each.started_at) / 1000);
  const ran = attempt.allocations.filter((each) => each.first_update);
  const line = { color: colour("edge"), width: 1, dash: "dot" };
  const shapes = ran
    .slice(1)
    .slice(-200)
    .map((each) => toAxis(byTime() ? began(each) : each.first_update - 1))
    .map((x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line, layer: "below" }));
  const starts =
    byTime() && arm.attempts.length > 1
      ? arm.attempts.map((each) => [each.number, each.allocations.find((one) => one.started_at)])
      : [];
  const annotations = starts
    .filter(([, first]) => first)
    .map(([number, first]) => ({
      x: toAxis(began(first)),
      yref: "paper",
      y: 1,
      xanchor: "left",
      yanchor: "bottom",
      showarrow: false,
      text: `attempt ${number}`,
    }));
  return { shapes, annotations, margin: { l: 64, r: 12, t: annotations.length ? 22 : 8, b: 44 } };
}
