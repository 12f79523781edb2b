// Draws panels above one another on one x axis, as SVG.
//
// A figure is { time, range, rules: [{ x, label }], panels }. A panel has a `share` of the height, and either
//   lanes: [{ name, colour, spans: [{ start, end, said }] }], or
//   title, log, lines: [{ name, x, y, updates, colour, width, dash, faint }] and marks: [{ x, y, shape, colour, said }].

import { h } from "./dom.js";
import { extent, logTicks, numberTicks, scale, timeTicks } from "./scales.js";

const MARGIN = { left: 62, right: 14, top: 4, bottom: 38 };
const HEADING = 22;
const SHAPES = {
  diamond: "m0 -7l7 7l-7 7l-7 -7z",
  cross: "m-7 -4l3 -3l4 4l4 -4l3 3l-4 4l4 4l-3 3l-4 -4l-4 4l-3 -3l4 -4z",
  triangle: "m0 -6l6 11h-12z",
};
const round = (pixel) => Math.round(pixel * 10) / 10;

/** Where everything goes: the x scale, and for each panel its top, bottom and y scale. */
export function arrange(figure, width, height) {
  const ends = figure.panels.flatMap(({ lanes = [], lines = [] }) => [
    ...lanes.flatMap((lane) => [lane.spans[0]?.start, lane.spans.at(-1)?.end]),
    ...lines.flatMap((line) => [line.x[0], line.x.at(-1)]),
  ]);
  const range = figure.range ?? extent(ends.map((end) => end ?? null)) ?? [0, 1];
  const x = scale(range[0] < range[1] ? range : [range[0] - 1, range[1] + 1], [MARGIN.left + 1, width - MARGIN.right]);
  const unit = (height - MARGIN.top - MARGIN.bottom) / figure.panels.reduce((sum, panel) => sum + panel.share, 0);
  let bottom = MARGIN.top;
  const panels = figure.panels.map((panel) => {
    const top = bottom + (panel.lanes && !figure.rules?.some((rule) => rule.label) ? 0 : HEADING);
    bottom += panel.share * unit;
    const shown = (value) => value !== null && (value > 0 || !panel.log);
    const values = extent((panel.lines ?? []).flatMap((line) => line.y.filter(shown))) ?? [1, 1];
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

export function drawFigure(figure, { x, panels, width, height, left, right, bottom }) {
  const most = Math.max(3.5, (right - left) / 85);
  const ticks = figure.time ? timeTicks(x, most) : numberTicks(x, most, 1);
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
    !figure.time && h("text", { x: (left + right) / 2, y: bottom + 34, "text-anchor": "middle" }, "update"),
    h("path.rule", { d: uprights(rules.map((rule) => rule.x)) }),
    rules.map((rule) => rule.label && h("text", { x: Math.min(x(rule.x), right - 60), y: 16 }, rule.label)),
    panels.map((panel) => h("g", {}, panel.lanes ? lanesOf(panel, x, left) : curvesOf(panel, x, left, right))),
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

function curvesOf(panel, x, left, right) {
  const { y, top, bottom } = panel;
  if (!panel.lines.some((line) => line.y.some(panel.shown))) {
    const why = panel.lines.some((line) => line.y.length)
      ? "no value that this scale can show"
      : "no update in this range";
    return h("text.title", { x: left, y: top + 14 }, `${panel.title}: ${why}`);
  }
  const ticks = (panel.log ? logTicks : numberTicks)(y, Math.max(4, (bottom - top) / 36));
  const path = (line) => {
    // A point that cannot be shown lifts the pen. "h0" makes a lone point a dot.
    const step = (value, index) => `${round(x(line.x[index]))} ${round(y(value))}`;
    const d = line.y.map((value, index) =>
      !panel.shown(value)
        ? ""
        : index && panel.shown(line.y[index - 1])
          ? `L${step(value, index)}`
          : `M${step(value, index)}h0`,
    );
    const style = `stroke: ${line.colour}; stroke-width: ${line.y.length > 1 ? (line.width ?? 1.5) : 6}; stroke-dasharray: ${line.dash ?? "none"}`;
    return h("path.line", { d: d.join(""), style, opacity: line.faint && 0.22 });
  };
  const marks = (panel.marks ?? []).filter((mark) => mark.x >= x.low && mark.x <= x.high);
  const box = { x: left, y: top, width: right - left, height: bottom - top };
  return [
    h("text.title", { x: left, y: top - 6 }, panel.title),
    h("path.grid", { d: ticks.map(([value]) => `M${left} ${round(y(value))}H${right}`).join("") }),
    ticks.map(([value, label]) => h("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, label)),
    h("svg", { ...box, viewBox: Object.values(box).join(" ") }, panel.lines.map(path)),
    marks.map((mark) =>
      h("path.mark", {
        d: `M${round(x(mark.x))} ${round(heightOf(panel, mark))}${SHAPES[mark.shape]}`,
        style: `fill: ${mark.colour}`,
      }),
    ),
  ];
}

export const heightOf = (panel, mark) => (panel.shown(mark.y) ? panel.y(mark.y) : panel.top + 6);
