import { address, campaignPath, get } from "./api.js";
import { CampaignCharts } from "./campaign-charts.js";
import { armsTable, groupsTable, sortChoices } from "./campaign-tables.js";
import { clusters } from "./clusters.js";
import { updateWindow } from "./curves.js";
import { h, patch } from "./dom.js";
import { duration, endsAt, hours, number, percent, plural, size, spread, whole } from "./format.js";
import { searchQuery, stateCounts, stateTile, toolbar } from "./listing.js";
import { keepDrawing, refresh } from "./live.js";
import { change, setting, settingList } from "./view.js";
import { card, choice, facts, meter, tile } from "./widgets.js";

const MEASURED_UNASKED = 100; // arms; a shared file system takes long over more
const measuresUnasked = ({ arms }) => arms <= MEASURED_UNASKED && !clusters().some((each) => each.problem);

export default function campaign(main, name) {
  document.title = `${name} · trainonce`;
  const [head, tables, rest] = [h("div.stack"), h("div.stack"), h("div.stack")];
  const [charts, disk] = [new CampaignCharts(name), new DiskUse(name)];
  main.append(h("div.stack", {}, head, charts.curves, tables, charts.finals, rest));

  keepDrawing(main, async (checked) => {
    const lists = ["metric", "group", "filter", "draw"].map((key) => [key, settingList(key)]);
    const found = await get(`${campaignPath(name)}/comparison`, {
      ...searchQuery(),
      ...updateWindow(),
      ...Object.fromEntries(lists),
      wins: setting("wins"),
      against: setting("against"),
    });
    await checked;
    const results = h("a.button", { href: address("/results.csv", { name }), download: true }, "Download all results");
    patch(head, heading(found, disk), verdict(found), toolbar(sortChoices(found), "last"));
    patch(tables, groupsTable(found), armsTable(found, results));
    patch(rest, Object.keys(found.shared).length > 0 && shared(found));
    await charts.draw(found);
    if (measuresUnasked(found.summary) && !disk.asked) disk.measure();
  });
}

/** Measuring reads every folder, so it is done once and on request, never at each update of the page. */
class DiskUse {
  constructor(name) {
    this.name = name;
  }

  async measure() {
    [this.asked, this.busy] = [true, true];
    try {
      this.total = (await get("/usage", { name: this.name })).reduce((sum, arm) => sum + arm.total, 0);
      this.problem = null;
    } catch (error) {
      this.problem = error.message;
    }
    this.busy = false;
    refresh();
  }

  tile(checkpoints, unasked) {
    const label = this.busy ? "Measuring…" : this.total === undefined ? "Measure all" : "Measure again";
    const button = h("button.link", { type: "button", onclick: () => this.busy || (this.measure(), refresh()) }, label);
    const what = this.problem ?? (this.total === undefined && "in checkpoints.");
    return unasked && this.total === undefined && !this.problem
      ? tile("Disk use", "", "Measuring…")
      : tile("Disk use", size(this.total ?? checkpoints), what, " ", button);
  }
}

function heading({ summary, outlay }, disk) {
  const left = summary.seconds_left;
  const whose = outlay.budgeted < summary.arms && `, for ${plural(outlay.budgeted, "arm")}`;
  const budget = outlay.budgeted > 0 && [
    `${hours(outlay.budget_used) || 0} of a budget of ${number(outlay.max_gpu_hours)}`,
    whose,
    meter(outlay.budget_used / outlay.max_gpu_hours),
  ];
  return [
    h("div", {}, h("a", { href: "/" }, "Overview"), h("div.row", {}, h("h1", {}, summary.name), stateCounts(summary))),
    h(
      "div.tiles",
      {},
      tile("Progress", percent(summary.progress), meter(summary.progress)),
      tile(
        "Time left",
        duration(left),
        left != null &&
          (summary.left_is_a_minimum ? "at least: some arms wait or are silent" : `about ${endsAt(left)}`),
      ),
      stateTile("attention", "Need attention", summary.attention),
      tile("GPU hours", hours(summary.gpu_hours), budget),
      disk.tile(outlay.checkpoints, measuresUnasked(summary)),
    ),
  ];
}

function verdict({ leaders: [best, next], out_of_the_running: out, metrics, wins }) {
  if (!best || !(next || out.length)) return h("div");
  const figure = ({ last, left_out: more }) => {
    const hidden = more ? ` (${whole(more)} more archived or filtered out)` : "";
    return `${spread(last)}${last.count > 1 || more ? ` over ${plural(last.count, "arm")}` : ""}${hidden}`;
  };
  const gap = next && Math.abs(best.last.mean - next.last.mean);
  const unfinished = [best, next].some((each) => each && each.completed < each.arms);
  const names = `${out.slice(0, 3).join("; ")}${out.length > 3 ? ` and ${whole(out.length - 3)} more` : ""}`;
  const remarks = [
    next && `Next is ${next.name}, ${figure(next)}.`,
    next && (gap ? gap < Math.max(best.last.std, next.last.std) && "The gap is within the spread." : "They are tied."),
    next && best.update !== next.update && `They are at updates ${whole(best.update)} and ${whole(next.update)}.`,
    out.length && `Left out, as an arm has failed or diverged: ${names}.`,
  ];
  const directions = [
    ["min", "lower"],
    ["max", "higher"],
  ];
  return h(
    "section.card.callout.good.row.apart",
    { "aria-label": "The best" },
    h(
      "div",
      {},
      h("p", {}, `Best by ${metrics[0]}${unfinished ? " so far" : ""}: `, h("b", {}, best.name), `, ${figure(best)}.`),
      h("p.muted", {}, remarks.filter(Boolean).join(" ")),
    ),
    choice("Better is", directions, wins, (value) => change({ wins: value })),
  );
}

function shared(found) {
  return card(
    "The same in every arm",
    null,
    facts(Object.entries(found.shared).map(([name, value]) => [name, h("code", {}, value)])),
  );
}
