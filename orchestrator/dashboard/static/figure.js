// Draws panels above one another on one x axis, as SVG.
//
// A figure is { height, range, rules: [{ x, label }], panels, legend }. Its x axis counts updates, unless it has
// `time` or an `axis`: { title, log, ticks }. A panel has a `share` of the height, and either
//   lanes: [{ name, colour, spans: [{ start, end, said }] }], or
//   title, log, lines and marks: [{ x, y, shape, colour, said }].
// A line is { name, x, y, updates, colour, width, dash, faint }. It may have `dots`, be `apart` as dots alone, lie in
// a `band` of [lows, highs], be smoothed from `real` values, and `say(index)` what a point is.

import { h } from "./dom.js";
import { extent, logTicks, numberTicks, paramTicks, scale, timeTicks } from "./scales.js";

const MARGIN = { left: 62, right: 14, top: 4, bottom: 38 };
const HEADING = 22;
const SHAPES = {
  diamond: "m0 -9l9 9l-9 9l-9 -9z",
  cross: "m-7 -4l3 -3l4 4l4 -4l3 3l-4 4l4 4l-3 3l-4 -4l-4 4l-3 -3l4 -4z",
  triangle: "m0 -6l6 11h-12z",
  circle: "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0 -8 0z",
  square: "m-5 -5h10v10h-10z",
};
const round = (pixel) => Math.round(pixel * 10) / 10;

/** Where everything goes: the x scale, and for each panel its top, bottom and y scale. */
export function arrange(figure, width, height) {
  const ends = figure.panels.flatMap(({ lanes = [], lines = [] }) => [
    ...lanes.flatMap((lane) => [lane.spans[0]?.start, lane.spans.at(-1)?.end]),
    ...lines.flatMap((line) => [line.x[0], line.x.at(-1)]),
  ]);
  const range = figure.range ?? extent(ends.map((end) => end ?? null)) ?? [0, 1];
  const spread = range[0] < range[1] ? range : [range[1] - 1, range[0] + 1];
  const x = scale(spread, [MARGIN.left + 1, width - MARGIN.right], figure.axis && { log: figure.axis.log, pad: 0.1 });
  const unit = (height - MARGIN.top - MARGIN.bottom) / figure.panels.reduce((sum, panel) => sum + panel.share, 0);
  let bottom = MARGIN.top;
  const panels = figure.panels.map((panel) => {
    const top = bottom + (panel.lanes && !figure.rules?.some((rule) => rule.label) ? 0 : HEADING);
    bottom += panel.share * unit;
    const shown = (value) => value !== null && (value > 0 || !panel.log);
    const values = extent(
      (panel.lines ?? []).flatMap((line) => [line.y, ...(line.band ?? [])].flat().filter(shown)),
    ) ?? [1, 1];
    const lanes = scale([-0.5, panel.lanes?.length - 0.5], [top, bottom]);
    return {
      ...panel,
      top,
      bottom,
      shown,
      y: panel.lanes ? lanes : scale(values, [bottom, top], { log: panel.log, pad: 0.05 }),
    };
  });
  return { x, panels, width, height, left: MARGIN.left, right: width - MARGIN.right, bottom };
}

export function drawFigure(figure, { x, panels, width, height, left, right, bottom }, stressed) {
  const most = Math.max(3.5, (right - left) / 85);
  const ticks = figure.time
    ? timeTicks(x, x.high - x.low < 10 ? most / 1.6 : most)
    : figure.axis
      ? paramTicks(x, most, figure.axis)
      : numberTicks(x, most, 1);
  const rules = (figure.rules ?? []).filter((rule) => rule.x >= x.low && rule.x <= x.high);
  const uprights = (places) =>
    panels
      .flatMap((panel) => places.map((place) => `M${round(x(place))} ${round(panel.top)}V${round(panel.bottom)}`))
      .join("");
  const anchor = (value) => (x(value) > right - 20 ? "end" : "middle");
  return h(
    "svg",
    { width, height, "aria-hidden": "true" },
    h("path.grid", { d: uprights(ticks.map(([value]) => value)) }),
    ticks.map(([value, ...lines]) =>
      lines.map(
        (line, index) =>
          line && h("text", { x: round(x(value)), y: bottom + 17 + 15 * index, "text-anchor": anchor(value) }, line),
      ),
    ),
    !figure.time &&
      h("text", { x: (left + right) / 2, y: bottom + 34, "text-anchor": "middle" }, figure.axis?.title ?? "update"),
    h("path.rule", { d: uprights(rules.map((rule) => rule.x)) }),
    rules.map((rule) => rule.label && h("text", { x: Math.min(x(rule.x), right - 60), y: 16 }, rule.label)),
    panels.map((panel) =>
      h("g", {}, panel.lanes ? lanesOf(panel, x, left) : curvesOf(panel, x, left, right, stressed)),
    ),
  );
}

function lanesOf({ lanes, y }, x, left) {
  const thickness = Math.min(16, y(1) - y(0) - 4);
  return lanes.map((lane, index) => {
    const inView = lane.spans.filter((span) => span.end >= x.low && span.start <= x.high);
    // At least a pixel and a half, or a save of seconds would vanish in a run of weeks.
    const bar = ({ start, end }) => {
      const from = x(Math.max(start, x.low));
      return `M${round(from)} ${round(y(index))}h${round(Math.max(1.5, x(Math.min(end, x.high)) - from))}`;
    };
    const style = `stroke: ${lane.colour}; stroke-width: ${thickness}`;
    return [
      h("text", { x: left - 6, y: y(index) + 4, "text-anchor": "end" }, lane.name),
      h("path", { d: inView.map(bar).join(""), style }),
    ];
  });
}

function curvesOf(panel, x, left, right, stressed) {
  const { y, top, bottom } = panel;
  if (!panel.lines.some((line) => line.y.some(panel.shown))) {
    const why = panel.lines.some((line) => line.y.length)
      ? "no value that this scale can show"
      : "no value has been reported";
    return h("text.title", { x: left, y: top + 14 }, `${panel.title}: ${why}`);
  }
  const ticks = (panel.log ? logTicks : numberTicks)(y, Math.max(4, (bottom - top) / 36));
  const point = (line, values, index) => `${round(x(line.x[index]))} ${round(y(values[index]))}`;
  const opacity = (line) => (stressed && line.name !== stressed ? 0.15 : 1) * (line.faint ? 0.22 : 1);
  const path = (line) => {
    // A point that cannot be shown lifts the pen. "h0" makes a lone point a dot.
    const runs = runsOf(line.y.map(panel.shown)).map((run) => run.map((index) => point(line, line.y, index)));
    const stroke = (kind, pieces, style) =>
      h(`path.${kind}`, {
        d: pieces.map((piece) => `M${piece}h0`).join(""),
        style: `stroke: ${line.colour}; ${style}`,
        opacity: opacity(line),
      });
    return [
      !line.apart &&
        stroke(
          "line",
          runs.map((run) => run.join("L")),
          `stroke-width: ${line.width ?? 1.5}; stroke-dasharray: ${line.dash ?? "none"}`,
        ),
      (line.dots || line.apart) && stroke("points", runs.flat(), `stroke-width: ${line.apart ? 9 : 6}`),
    ];
  };
  const band = (line) => {
    if (!line.band) return null;
    const [lows, highs] = line.band;
    const outline = (run) => [
      ...run.map((at) => point(line, highs, at)),
      ...run.toReversed().map((at) => point(line, lows, at)),
    ];
    const d = runsOf(lows.map(panel.shown)).map((run) => `M${outline(run).join("L")}z`);
    return h("path.spread", { d: d.join(""), style: `fill: ${line.colour}`, opacity: 0.18 * opacity(line) });
  };
  const marks = (panel.marks ?? []).filter((mark) => mark.x >= x.low && mark.x <= x.high);
  const box = { x: left - 4, y: top, width: right - left + 9, height: bottom - top };
  return [
    h("text.title", { x: left, y: top - 6 }, panel.title),
    h("path.grid", { d: ticks.map(([value]) => `M${left} ${round(y(value))}H${right}`).join("") }),
    ticks.map(([value, label]) => h("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, label)),
    h("svg", { ...box, viewBox: Object.values(box).join(" ") }, panel.lines.map(band), panel.lines.map(path)),
    marks.map((mark) =>
      h("path.mark", {
        d: `M${round(x(mark.x))} ${round(heightOf(panel, mark))}${SHAPES[mark.shape]}`,
        style: `fill: ${mark.colour}`,
      }),
    ),
  ];
}

/** The indexes of each unbroken run of true values. */
function runsOf(flags) {
  const runs = [];
  flags.forEach((flag, index) => flag && (flags[index - 1] ? runs.at(-1).push(index) : runs.push([index])));
  return runs;
}

/** A mark that no line carries lies on the axis, and one whose value cannot be shown at the top. */
export const heightOf = (panel, mark) =>
  mark.y === undefined ? panel.bottom : panel.shown(mark.y) ? panel.y(mark.y) : panel.top + 6;
