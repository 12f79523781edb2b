// A campaign's curves, of arms or of groups, and each arm's final value against a param.

import { armPath, get } from "./api.js";
import { Chart } from "./chart.js";
import {
  controls,
  evaluationMarks,
  fromItsOrigin,
  linesOf,
  lookOf,
  notFiniteMarks,
  originMark,
  updateWindow,
  zoomToUpdates,
} from "./curves.js";
import { h, patch } from "./dom.js";
import { number, plural, whole } from "./format.js";
import { extent } from "./scales.js";
import { change, setting } from "./view.js";
import { card, choice, empty, several } from "./widgets.js";

const SETTING = "-seed";
const FEW_VALUES = 8;

export class CampaignCharts {
  constructor(campaign) {
    [this.campaign, this.cache] = [campaign, new Map()];
    this.chart = new Chart("The curves of what is drawn", zoomToUpdates);
    this.scatter = new Chart("Each arm's last value against a param");
    [this.options, this.note, this.against] = [h("div"), h("div"), h("div.row")];
    this.curves = card("Curves", null, this.options, this.chart.node, this.chart.legend, this.note);
    this.finals = card("Final values", this.against, this.scatter.node, this.scatter.legend);
    this.finals.hidden = true;
  }

  async draw(found) {
    const { metrics, drawn, group } = found;
    const groupBy = several("Group by", "And by", groupings(found), group, (names) =>
      change({ group: names, draw: "" }),
    );
    patch(this.options, controls(found.metric_names, metrics, change, found.params.length > 0 && groupBy));
    this.drawFinals(found);
    const parts = await Promise.all(drawn.map((each) => (group.length ? ofGroup(each) : this.ofArm(each, metrics))));
    const panels = metrics.map((metric) => ({
      share: 1,
      title: metric,
      log: Boolean(setting("log")),
      lines: parts.flatMap((part) => part.get(metric)?.lines ?? []),
      marks: parts.flatMap((part) => part.get(metric)?.marks ?? []),
    }));
    const ends = extent(
      panels.flatMap((panel) =>
        panel.lines
          .flatMap((line) => [line.x[0], line.x.at(-1)])
          .concat(panel.marks.filter(({ y }) => y === null).map(({ x }) => x)),
      ),
    );
    const link = (name) => !group.length && armPath({ campaign: this.campaign, name });
    this.chart.node.hidden = !ends;
    this.chart.draw({
      height: 12 + 12 * panels.length,
      range: ends && [Number(setting("from", ends[0])), Number(setting("to", ends[1]))],
      panels,
      legend: ends && drawn.map((each) => ({ ...lookOf(each), href: link(each.name) })),
    });
    patch(
      this.note,
      ends ? key(found, panels) : empty("No curves to show", "Tick Draw for an arm that has this metric."),
    );
  }

  /** Asks only if the arm or the view has changed. */
  async ofArm(drawn, metric) {
    const query = { metric, points: 600, margins: true, ...updateWindow() };
    const mark = JSON.stringify([query, drawn.version]);
    if (this.cache.get(drawn.name)?.mark !== mark) {
      const deleted = (error) => (error.status === 404 ? [] : Promise.reject(error));
      const path = armPath({ campaign: this.campaign, name: drawn.name });
      this.cache.set(drawn.name, { mark, curves: await get(`${path}/curves`, query).catch(deleted) });
    }
    const look = lookOf(drawn);
    const partOf = (curve) => {
      const series = fromItsOrigin(curve);
      const lines = series.updates.length ? linesOf(series, series.updates, look) : [];
      const origin = originMark(curve.origin, lines.at(-1));
      const diverged = notFiniteMarks(curve, (each) => each.updates, drawn.name);
      const marks = [...origin, ...diverged, ...evaluationMarks(curve.evaluated, lines.at(-1))];
      return [curve.metric, { lines, marks }];
    };
    return new Map(this.cache.get(drawn.name).curves.map(partOf));
  }

  drawFinals({ finals, against, params, metrics, drawn, group }) {
    this.finals.hidden = !finals.length;
    if (!finals.length) return;
    patch(
      this.against,
      choice(`Last ${metrics[0]} against`, params, against, (name) => change({ against: name })),
    );
    const axis = axisOf([...new Set(finals.map((each) => each.x))]);
    const looks = new Map(drawn.map((each) => [each.name, lookOf(each)]));
    const colourOf = (each) => looks.get(group.length ? each.group : each.arm)?.colour ?? "var(--grey)";
    const dots = [...Map.groupBy(finals, colourOf)].map(([colour, members]) => {
      members.sort((a, b) => axis.place(a.x) - axis.place(b.x));
      const say = (index) => [members[index].arm, `${against}=${members[index].x}: ${number(members[index].y)}`];
      return { colour, apart: true, x: members.map((each) => axis.place(each.x)), y: members.map(({ y }) => y), say };
    });
    const diverged = finals.filter((each) => each.y === null);
    const marks = diverged.map((each) => ({
      x: axis.place(each.x),
      y: null,
      shape: "triangle",
      colour: "var(--bad)",
      said: `${each.arm}: not finite`,
    }));
    // Groups that span the param get a line each. Otherwise one line joins the means of all.
    const spanning = group.length && ![SETTING, against].some((name) => group.includes(name));
    const ofOne = (look) =>
      meanLine(
        finals.filter((each) => each.group === look.name),
        axis,
        against,
        look,
      );
    const shared = new Set(finals.map((each) => each.x)).size < finals.length;
    const ofAll = () =>
      shared ? [meanLine(finals, axis, against, { name: "mean", colour: "var(--muted)", dash: "4 4" })] : [];
    const mean = spanning ? [...looks.values()].map(ofOne) : ofAll();
    this.scatter.draw({
      height: 18,
      axis: { ...axis, title: against },
      panels: [{ share: 1, title: metrics[0], log: Boolean(setting("log")), lines: [...mean, ...dots], marks }],
      legend: mean,
    });
  }
}

function groupings({ params }) {
  const seeds = params.includes("seed") ? [[SETTING, "all but the seed"]] : [];
  return [["", "nothing"], ...seeds, ...params];
}

function ofGroup(drawn) {
  const partOf = ([metric, band]) => {
    const say = (index) => {
      const [update, mean, arms] = [whole(band.updates[index]), band.means[index], band.arms[index]];
      const where =
        band.sizes[index] > 1 ? `averaged over ${band.sizes[index]} updates near ${update}` : `update ${update}`;
      const range = `the mean of ${plural(arms, "arm")}, from ${number(band.lows[index])} to ${number(band.highs[index])}`;
      const what = number(mean);
      return [drawn.name, `${where}: ${mean === null ? "not finite" : what}`, arms > 1 && mean !== null && range];
    };
    const look = { ...lookOf(drawn), say, band: [band.lows, band.highs], width: 2 };
    const lines = band.updates.length ? linesOf({ ...band, values: band.means }, band.updates, look) : [];
    const origin = originMark(band.origin, lines.at(-1));
    return [metric, { lines, marks: [...origin, ...evaluationMarks(band.evaluated, lines.at(-1))] }];
  };
  return new Map(Object.entries(drawn.bands).map(partOf));
}

/** Numbers get a scale, in powers of ten if they span one. Anything else gets a place each. */
function axisOf(values) {
  const numeric = values.every((each) => each.trim() && Math.abs(Number(each)) <= Number.MAX_SAFE_INTEGER);
  if (!numeric) {
    const places = new Map(values.toSorted(new Intl.Collator("en", { numeric: true }).compare).map((x, at) => [x, at]));
    return { place: (value) => places.get(value), ticks: [...places].map(([value, at]) => [at, value]) };
  }
  const [low, high] = extent(values.map(Number));
  const ticks =
    values.length <= FEW_VALUES && values.map((value) => [Number(value), value]).sort((a, b) => a[0] - b[0]);
  return { place: Number, log: low > 0 && high / low >= 9, ticks };
}

function meanLine(finals, axis, against, look) {
  const columns = [...Map.groupBy(finals, (each) => each.x)].sort(([a], [b]) => axis.place(a) - axis.place(b));
  const mean = (arms) =>
    arms.some(({ y }) => y === null) ? null : arms.reduce((sum, { y }) => sum + y, 0) / arms.length;
  const y = columns.map(([, arms]) => mean(arms));
  const say = (index) => [
    `${look.name} at ${against}=${columns[index][0]}`,
    `mean of ${plural(columns[index][1].length, "arm")}: ${number(y[index] ?? "not finite")}`,
  ];
  return { ...look, x: columns.map(([x]) => axis.place(x)), y, say };
}

function key({ drawn, matching, group }, panels) {
  const shapes = new Set(panels.flatMap((panel) => panel.marks.map((mark) => mark.shape)));
  const kind = group.length ? "groups" : "arms";
  const remarks = [
    drawn.length < matching.curves &&
      `${drawn.length} of ${whole(matching.curves)} ${kind} are drawn. Tick Draw for others.`,
    group.length && "A line is the mean of a group's arms, and its band reaches from the lowest to the highest.",
    shapes.has("circle") && "● marks an evaluation.",
    shapes.has("triangle") && "▲ marks a value that is not finite.",
    shapes.has("square") && "■ marks where a branch leaves its parent.",
  ];
  return h("p.muted", {}, remarks.filter(Boolean).join(" "));
}
