import { armPath, campaignPath, get } from "./api.js";
import { h, patch } from "./dom.js";
import { duration, endsAt, hours, percent, plural, text } from "./format.js";
import { armColumns, armLink, nothingMatches, searchQuery, showMore, sorts, toolbar } from "./listing.js";
import { keepDrawing } from "./live.js";
import { change, setting } from "./view.js";
import { stateCounts } from "./overview.js";
import { Chart } from "./chart.js";
import { chosenMetric, controls, linesOf, updateWindow } from "./curves.js";
import { card, empty, facts, meter, swatch, table, tile } from "./widgets.js";

const COLOURS = ["#3b7ddd", "#e0731f", "#1f9e6e", "#d1477a", "#9467d6", "#b09412", "#17a5b8", "#8f6b52"];
const DASHES = ["none", "7 4", "1 4"];
const MOST_CURVES = COLOURS.length * DASHES.length;

export default function campaign(main, name) {
  document.title = `${name} · trainonce`;
  const [head, options, note, arms] = [h("div.stack"), h("div"), h("div"), h("div.stack")];
  const zoom = (range) =>
    change({ from: range && Math.max(1, Math.floor(range[0])), to: range && Math.max(1, Math.ceil(range[1])) });
  const chart = new Chart("The curves of the arms that are ticked in the table", zoom);
  chart.node.classList.add("short");
  main.append(h("div.stack", {}, head, card("Curves", null, options, note, chart.node), arms));
  const [cache, firstSeen] = [new Map(), []];

  keepDrawing(main, async () => {
    const found = await get(campaignPath(name), searchQuery());
    const [drawn, metric] = [
      drawnArms(found.arms, firstSeen),
      chosenMetric(found.metric_names.length ? found.metric_names : ["loss"]),
    ];
    patch(head, heading(found));
    patch(options, controls(found.metric_names, change));
    patch(arms, toolbar(), comparison(found, drawn), Object.keys(found.shared).length > 0 && shared(found));
    // A ticked arm stays in the chart while a search hides its row.
    const armOf = (each) =>
      found.arms.find((arm) => arm.name === each) ?? { ...found.summary, campaign: name, name: each };
    const curves = await Promise.all(drawn.map((each) => each && curveOf(armOf(each), metric, cache)));
    const lines = curves.flatMap((curve, index) => {
      const look = {
        name: drawn[index],
        colour: COLOURS[index % COLOURS.length],
        dash: DASHES[Math.floor(index / COLOURS.length)],
      };
      return curve ? linesOf(curve.counted, curve.counted.updates, look) : [];
    });
    chart.node.hidden = !lines.length;
    patch(
      note,
      !lines.length && empty("No curves to show", "They appear once an arm that is ticked below reports this metric."),
    );
    chart.draw({ panels: [{ share: 1, title: metric, log: Boolean(setting("log")), lines }] });
  });
}

/** Names, each in the place that gives it its colour. Until the user ticks some, the first that were seen to train. */
function drawnArms(arms, firstSeen) {
  const fresh = arms.filter((arm) => arm.update && !firstSeen.includes(arm.name)).map((arm) => arm.name);
  firstSeen.push(...fresh.slice(0, COLOURS.length - firstSeen.length));
  return setting("arms") ? setting("arms").split("/").slice(0, MOST_CURVES) : firstSeen;
}

async function curveOf(arm, metric, cache) {
  const query = { metric, points: 600, ...updateWindow() };
  const mark = JSON.stringify([query, arm.changed_at, arm.update]);
  if (cache.get(arm.name)?.mark !== mark) {
    const unknown = (error) => (error.status === 404 ? [] : Promise.reject(error));
    cache.set(arm.name, { mark, curve: (await get(`${armPath(arm)}/curves`, query).catch(unknown))[0] });
  }
  return cache.get(arm.name).curve;
}

function heading({ summary }) {
  const left = summary.seconds_left;
  return [
    h(
      "div",
      {},
      h("a", { href: "/" }, "Overview"),
      h("div.row", {}, h("h1", {}, summary.name), stateCounts(summary.states)),
    ),
    h(
      "div.tiles",
      {},
      tile("Progress", percent(summary.progress), meter(summary.progress)),
      tile(
        "Time left",
        duration(left),
        left != null && (summary.left_is_a_minimum ? "at least: arms are waiting" : `about ${endsAt(left)}`),
      ),
      tile("Need attention", String(summary.attention)),
      tile("GPU hours", hours(summary.gpu_hours)),
    ),
  ];
}

function comparison(found, drawn) {
  if (!found.arms.length) return h("div.card", {}, nothingMatches());
  const pick = (arm) => {
    const index = drawn.indexOf(arm.name);
    const onchange = (event) => {
      const places = [...drawn, ""];
      places[index < 0 ? places.indexOf("") : index] = event.target.checked ? arm.name : "";
      // No name holds a slash, so one alone means that none is ticked.
      change({ arms: places.join("/").replace(/\/+$/, "") || "/" });
    };
    const box = h("input", {
      type: "checkbox",
      checked: index >= 0,
      disabled: index < 0 && drawn.filter(Boolean).length >= MOST_CURVES,
      "aria-label": `Draw ${arm.name}`,
      onchange,
    });
    return h(
      "span.pick",
      {},
      box,
      swatch(index < 0 ? "transparent" : COLOURS[index % COLOURS.length]),
      armLink(arm, arm.name),
    );
  };
  const [state, ...figures] = armColumns();
  const param = (name) => ({
    title: name,
    cell: (arm) => name in arm.params && h("code", { title: text(arm.params[name]) }, shorten(text(arm.params[name]))),
  });
  const columns = [
    sorts("name", { title: "Arm", class: "wraps wide", bare: true, cell: pick }),
    state,
    ...found.params.map(param),
    ...figures,
  ];
  const aside = h("span.muted", {}, `${plural(found.matching, "arm")}, with the params that differ`);
  return card(
    "Arms",
    aside,
    table("Arms", columns, found.arms, (arm) => arm.name),
    showMore(found.arms.length, found.matching),
  );
}

const shorten = (value) => (value.length > 28 ? `${value.slice(0, 12)}…${value.slice(-14)}` : value);

function shared(found) {
  return card(
    "The same in every arm",
    null,
    facts(Object.entries(found.shared).map(([name, value]) => [name, h("code", {}, text(value))])),
  );
}
