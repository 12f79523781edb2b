// What the two charts share: the choice of metric, smoothing, and the window of updates.

import { h } from "./dom.js";
import { change, setting } from "./view.js";
import { choice, toggle } from "./widgets.js";

export const chosenMetric = (names) =>
  names.includes(setting("metric", "loss")) ? setting("metric", "loss") : names[0];
export const updateWindow = () => ({ first: setting("from"), last: setting("to") });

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

/** One curve: as it is, or smoothed over a faint copy of that. */
export function linesOf(series, x, look, amount = Number(setting("smooth", 0))) {
  const line = { x, y: series.values, updates: series.updates, ...look };
  return amount > 0
    ? [
        { ...line, faint: true },
        { ...line, y: smoothed(series, amount), width: 2 },
      ]
    : [line];
}

export function controls(names, onZoom, ...more) {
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
    oninput: (event) => change({ smooth: Number(event.target.value) }),
  });
  return h(
    "div.row",
    {},
    names.length > 0 && choice("Metric", names, chosenMetric(names), (metric) => change({ metric })),
    more,
    h("label", {}, "Smoothing", smoothing),
    toggle("Log scale", Boolean(setting("log")), (on) => change({ log: on && "1" })),
    h("label", {}, "Updates", bound("from", "First update shown"), bound("to", "Last update shown")),
    h("button", { type: "button", onclick: () => onZoom({ from: "", to: "" }) }, "Reset zoom"),
  );
}
