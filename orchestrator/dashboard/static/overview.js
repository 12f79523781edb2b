import { actionButtons } from "./actions.js";
import { campaignPath, get } from "./api.js";
import { clusterColumn } from "./clusters.js";
import { h, patch } from "./dom.js";
import { ago, number, percent, plural, whole } from "./format.js";
import {
  armLink,
  labels,
  nothingMatches,
  progressColumn,
  reasonOf,
  searchQuery,
  showMore,
  sorts,
  stateCounts,
  stateOf,
  stateTile,
  timeColumns,
  toolbar,
} from "./listing.js";
import { keepDrawing } from "./live.js";
import { prose } from "./messages.js";
import { selectColumn, selectionBar } from "./selection.js";
import { change, setting } from "./view.js";
import { card, empty, meter, table } from "./widgets.js";

const FIRST_FEW = 4;
const ORDERS = Object.entries({
  activity: "Activity",
  name: "Name",
  progress: "Progress",
  loss: "Loss",
  left: "Time left",
  gpu_hours: "GPU hours",
});

export default function overview(main) {
  keepDrawing(main, async (checked) => {
    const [found] = await Promise.all([get("/overview", searchQuery()), checked]);
    document.title = `${found.needing_attention ? `(${found.needing_attention}) ` : ""}trainonce`;
    const content =
      Object.keys(found.states).length + found.archived
        ? [tiles(found), toolbar(ORDERS, "activity"), lists(found)]
        : welcome();
    patch(main, h("div.stack", {}, h("h1.unseen", {}, "Overview"), content));
  });
}

function welcome() {
  const how = [
    h("a.writes", { href: "/submit" }, "Submit a campaign here, or"),
    " run ",
    h("code", {}, "trainonce submit FILE"),
    ".",
  ];
  return h(
    "div.card",
    {},
    empty("No arms yet", h("p", {}, how), h("p", {}, "They appear on this page by themselves.")),
  );
}

function tiles({ states, needing_attention: needy }) {
  const plain = ["Running", "Queued", "Completed"].map((label) => [label.toLowerCase(), label]);
  return h(
    "div.tiles",
    {},
    stateTile("attention", "Need attention", needy),
    plain.map(([state, label]) => stateTile(state, label, states[state])),
  );
}

const figureColumns = (lossOf) => [
  sorts("loss", { title: "Loss", class: "number", cell: (row) => number(lossOf(row)) }),
  sorts("left", timeColumns.left),
  sorts("gpu_hours", timeColumns.gpu_hours, { descends: true }),
];

function lists(found) {
  if (!found.matching.arms) return h("div.card", {}, nothingMatches());
  const campaigns = [
    sorts("name", {
      title: "Campaign",
      class: "wraps wide",
      bare: true,
      cell: (each) => h("a.name", { href: campaignPath(each.name) }, each.name),
    }),
    { title: "Arms", class: "wraps", bare: true, cell: (each) => stateCounts(each) },
    sorts(
      "progress",
      {
        title: "Progress",
        cell: (each) => [
          percent(each.progress),
          meter(each.progress, each.states.running ? "running" : each.progress < 1 ? "queued" : "completed"),
        ],
      },
      { descends: true },
    ),
    ...figureColumns((each) => each.loss),
  ];
  const arms = [
    selectColumn(found.arms),
    sorts("name", {
      title: "Arm",
      class: "wraps roomy",
      bare: true,
      cell: (arm) => [
        armLink(arm, arm.name),
        labels(arm),
        h("small.clamp.one.muted", { title: arm.campaign }, arm.campaign),
      ],
    }),
    { title: "State", class: "state", bare: true, cell: stateOf },
    ...clusterColumn(found.arms),
    sorts("progress", progressColumn, { descends: true }),
    ...figureColumns((arm) => arm.metrics.loss),
    {
      title: "Reason",
      class: "wraps roomy",
      bare: true,
      cell: (arm) => h("span.muted", { class: arm.setback ? "" : "clamp" }, prose(reasonOf(arm))),
    },
  ];
  const count = (kind, thing) => h("span.muted", {}, plural(found.matching[kind], thing));
  return [
    attention(found),
    card(
      "Campaigns",
      count("campaigns", "campaign"),
      table("Campaigns", campaigns, found.campaigns, (each) => each.name),
      showMore(found.campaigns.length, found.matching.campaigns),
    ),
    card(
      "Arms",
      count("arms", "arm"),
      selectionBar(found.arms),
      table("Arms", arms, found.arms, keyOf),
      showMore(found.arms.length, found.matching.arms),
    ),
  ];
}

const keyOf = (arm) => `${arm.campaign}/${arm.name}`;

function attention(found) {
  const all = setting("state") === "attention";
  const shown = all ? found.attention : found.attention.slice(0, FIRST_FEW);
  if (!shown.length) return h("div");
  const item = (arm) =>
    h(
      "li",
      { "data-key": keyOf(arm) },
      h(
        "div",
        {},
        h(
          "div.row",
          {},
          armLink(arm),
          stateOf(arm),
          arm.cluster && h("span.muted", {}, `on ${arm.cluster}`, arm.as_of && `, seen ${ago(arm.as_of)}`),
          h(
            "span.muted",
            {},
            arm.updated_at && `Its curve reaches update ${whole(arm.update)}, trained ${ago(arm.updated_at)}`,
          ),
        ),
        h("p", {}, prose(reasonOf(arm))),
        h("p", {}, h("strong", {}, "Next: "), prose(arm.next_step)),
      ),
      actionButtons(arm),
    );
  const rest = h(
    "button",
    { type: "button", onclick: () => change({ state: "attention" }) },
    `Show all ${whole(found.matching.attention)}`,
  );
  const section = card(
    "Needs attention",
    !all && shown.length < found.matching.attention && rest,
    h("ul.needs", {}, shown.map(item)),
    all && showMore(shown.length, found.matching.attention),
  );
  section.classList.add("callout", "bad");
  return section;
}
