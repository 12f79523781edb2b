// What the two charts share: Plotly's settings, smoothing, the controls, and zoom that fetches finer points.

import { h } from "./dom.js";
import { change, setting } from "./live.js";
import { choice, toggle } from "./widgets.js";

export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Plotly reads some tags in any text that it is given, and %{...} in templates. */
export const plain = (text) =>
  text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%", "&#37;");

export const chosenMetric = (names) =>
  names.includes(setting("metric", "loss")) ? setting("metric", "loss") : names[0];
export const updateWindow = () => ({ first: setting("from"), last: setting("to") });

export function axis(more) {
  return {
    gridcolor: colour("line"),
    linecolor: colour("line"),
    zeroline: false,
    automargin: true,
    exponentformat: "e",
    ...more,
  };
}

export const metricAxis = (name, more) =>
  axis({
    title: { text: plain(name ?? ""), standoff: 8 },
    type: setting("log") ? "log" : "linear",
    fixedrange: true,
    ...more,
  });

/** A running mean of the points' own means, so that the extremes which were kept for their spikes do not pull it. */
export function smoothed(series) {
  const weight = 1 - (1 - Number(setting("smooth", 0)) / 100) ** 2;
  let [sum, share] = [0, 0];
  return series.means.map((mean) => {
    if (mean === null) return null;
    [sum, share] = [sum * weight + mean * (1 - weight), share * weight + (1 - weight)];
    return sum / share;
  });
}

/** One curve: as it is, or smoothed over a faint copy of that. */
export function curveTraces(series, x, line, more, smooth = Number(setting("smooth", 0)) > 0) {
  const mode = series.values.length > 1 ? "lines" : "markers";
  const trace = {
    type: "scatter",
    mode,
    x,
    y: series.values,
    customdata: series.updates,
    line: { width: 1.5, ...line },
    marker: { color: line.color },
    ...more,
  };
  return smooth
    ? [
        { ...trace, opacity: 0.2, hoverinfo: "skip", hovertemplate: undefined, showlegend: false },
        { ...trace, y: smoothed(series), line: { ...trace.line, width: 2 } },
      ]
    : [trace];
}

export function controls(names, onZoom, ...more) {
  const bound = (name, label) =>
    h("input", {
      type: "number",
      min: 1,
      step: 1,
      placeholder: name,
      "aria-label": label,
      value: setting(name),
      onchange: (event) => onZoom({ [name]: event.target.validity.valid && event.target.value }),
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

/** `onDrag` gets the x range that the user chose, or nothing after a double click. */
export async function plot(node, traces, layout, onDrag) {
  await window.plotlyReady;
  const mark = JSON.stringify([traces, layout, colour("text")]);
  if (node.drawn === mark || node.dragging) return;
  const first = !node.drawn;
  node.drawn = mark;
  const font = { family: getComputedStyle(node).fontFamily, size: 12, color: colour("muted") };
  const hoverlabel = { bgcolor: colour("card"), bordercolor: colour("edge"), font: { color: colour("text") } };
  // On a touch screen a drag must scroll the page. The two number fields zoom there.
  const dragmode = matchMedia("(pointer: coarse)").matches ? false : "zoom";
  const shared = {
    font,
    hoverlabel,
    dragmode,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 64, r: 12, t: 8, b: 44 },
    showlegend: false,
  };
  await Plotly.react(
    node,
    traces,
    { ...shared, ...layout },
    { displayModeBar: false, responsive: true, showTips: false, doubleClick: false },
  );
  if (!first) return;
  node.on(
    "plotly_relayout",
    (moved) =>
      "xaxis.range[0]" in moved &&
      "xaxis.range[1]" in moved &&
      onDrag([moved["xaxis.range[0]"], moved["xaxis.range[1]"]]),
  );
  node.on("plotly_doubleclick", () => onDrag());
  node.addEventListener("pointerdown", () => (node.dragging = true));
  for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => (node.dragging = false));
}
