// What the charts of an arm and of a campaign share: the metrics, smoothing, colours, and the window of updates.

import { h } from "./dom.js";
import { whole } from "./format.js";
import { change, setting } from "./view.js";
import { several, toggle } from "./widgets.js";

export const MOST_CURVES = 24;
const MOST_METRICS = 6;
const FEW_POINTS = 30;
const COLOURS = "#3b7ddd #e0731f #1f9e6e #d1477a #9467d6 #b09412 #17a5b8 #8f6b52 #e04545 #76a82a #c95fd0 #6a7fa0".split(
  " ",
);
const DASHES = ["none", "7 4", "1 4", "9 4 1 4", "14 5", "3 3"];

export const lookOf = ({ name, colour, dash = 0 }) => ({
  name,
  colour: COLOURS[colour % COLOURS.length],
  dash: DASHES[dash % DASHES.length],
});
export const updateWindow = () => ({ first: setting("from"), last: setting("to") });

export const zoomToUpdates = (range) =>
  change({ from: range && Math.max(1, Math.floor(range[0])), to: range && Math.max(1, Math.ceil(range[1])) });

/** A running mean of the points' own means, so that the extremes which were kept for their spikes do not pull it. */
function smoothed(series, amount) {
  const weight = 1 - (1 - Math.min(amount, 95) / 100) ** 2;
  let [sum, share] = [0, 0];
  return series.means.map((mean) => {
    if (mean === null) return null;
    [sum, share] = [sum * weight + mean * (1 - weight), share * weight + (1 - weight)];
    return sum / share;
  });
}

/** One curve: as it is, or smoothed over a faint copy of that. A few points are shown each, and never smoothed. */
export function linesOf(series, x, look, amount = Number(setting("smooth", 0))) {
  const line = { x, y: series.values, updates: series.updates, dots: x.length <= FEW_POINTS, ...look };
  if (line.dots || !(amount > 0)) return [line];
  return [
    { ...line, faint: true, band: null },
    { ...line, y: smoothed(series, amount), real: series.values, width: 2 },
  ];
}

/** A branch's curve begins with the last point that it has from its parent, unless the view ends before that. */
export function fromItsOrigin({ counted, inherited, origin }) {
  const joined = (column) => [column, [...inherited[column].slice(-1), ...counted[column]]];
  const inView = Number(setting("to", Infinity)) >= origin;
  return counted.updates.length && inView ? Object.fromEntries(Object.keys(counted).map(joined)) : counted;
}

export function originMark(x, line) {
  const { name, colour } = line ?? {};
  const y = heightAt(line, x);
  const said = `${name ?? "It"} leaves its parent's curve at update ${whole(x)}`;
  return x && y !== undefined ? [{ x, y, shape: "square", colour, said }] : [];
}

/** The height of a line at any x that it spans. */
export function heightAt(line, x, isAValue = true) {
  const next = line?.x.findIndex((each) => each >= x) ?? -1;
  if (next < 0 || (next === 0 && line.x[0] > x)) return undefined;
  if (line.x[next] === x) return line.y[next] ?? undefined;
  const [from, to, share] = [
    line.y[next - 1],
    line.y[next],
    (x - line.x[next - 1]) / (line.x[next] - line.x[next - 1]),
  ];
  if (from === null || to === null) return undefined;
  return isAValue && setting("log") && from > 0 && to > 0 ? from * (to / from) ** share : from + (to - from) * share;
}

/** Where an update lies on a line, whatever its x is. A few points do not say when the updates between them were. */
export function placeOn(line, update) {
  const along = (values) => heightAt({ x: line.updates, y: values }, update, values === line.y);
  if (!line || (line.dots && line.x !== line.updates && !line.updates.includes(update))) return null;
  const [x, y] = [line.x === line.updates ? update : along(line.x), along(line.y)];
  return y === undefined ? null : { x, y };
}

export function notFiniteMarks({ counted, redone }, xOf, name) {
  const mark = (series, index) => ({
    x: xOf(series)[index],
    y: null,
    shape: "triangle",
    colour: "var(--bad)",
    said: [name, `update ${whole(series.updates[index])}: not finite`],
  });
  return [counted, ...redone].flatMap((series) =>
    series.values.flatMap((value, at) => (value === null ? [mark(series, at)] : [])),
  );
}

/** On a curve that does not show its points anyway. */
export function evaluationMarks(updates, line) {
  const mark = (update) => ({
    ...placeOn(line, update),
    shape: "circle",
    colour: line.colour,
    said: [line.name, `evaluated at update ${whole(update)}`].filter(Boolean).join(": "),
  });
  return line && !line.dots ? updates.map(mark).filter(({ y }) => y !== undefined) : [];
}

export function controls(names, chosen, onZoom, ...more) {
  const bound = (name, label) =>
    h("input", {
      type: "number",
      min: 1,
      max: 10 ** 15,
      step: 1,
      placeholder: name,
      "aria-label": label,
      value: setting(name),
      onchange: (event) => onZoom({ [name]: event.target.validity.valid && event.target.valueAsNumber }),
    });
  const smoothing = h("input", {
    type: "range",
    min: 0,
    max: 95,
    step: 5,
    value: setting("smooth", "0"),
    oninput: (event) => change({ smooth: Number(event.target.value) }, "smooth"),
  });
  const choose = (metric) =>
    change({ metric: metric.slice(0, MOST_METRICS), ...(metric[0] !== chosen[0] && { wins: "" }) });
  return h(
    "div.row",
    {},
    names.length > 0 && several("Metric", chosen.length < MOST_METRICS && "Also show", names, chosen, choose),
    more,
    h("label", {}, "Smoothing", smoothing),
    toggle("Log scale", Boolean(setting("log")), (on) => change({ log: on && "1" })),
    h("label", {}, "Updates", bound("from", "First update shown"), bound("to", "Last update shown")),
    h("button", { type: "button", onclick: () => onZoom({ from: "", to: "" }) }, "Reset zoom"),
  );
}
