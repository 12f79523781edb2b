import { actionButtons } from "./actions.js";
import { campaignPath, get } from "./api.js";
import { h, patch } from "./dom.js";
import { ago, percent, plural, whole, words } from "./format.js";
import {
  armColumns,
  armLink,
  figureColumns,
  nothingMatches,
  searchQuery,
  showMore,
  silence,
  sorts,
  toolbar,
} from "./listing.js";
import { keepDrawing } from "./live.js";
import { change, setting } from "./view.js";
import { prose } from "./messages.js";
import { badge, card, empty, meter, table } from "./widgets.js";

const FIRST_FEW = 4;
const ORDER = ["failed", "running", "stopping", "queued", "held", "cancelled", "completed", "handed_off"];

export default function overview(main) {
  keepDrawing(main, async () => {
    const found = await get("/overview", searchQuery());
    document.title = `${found.needing_attention ? `(${found.needing_attention}) ` : ""}trainonce`;
    const content = Object.keys(found.states).length ? [tiles(found), toolbar(), lists(found)] : welcome();
    patch(main, h("div.stack", {}, h("h1.unseen", {}, "Overview"), content));
  });
}

export function stateCounts(states) {
  return h(
    "span.badges",
    {},
    ORDER.filter((state) => states[state]).map((state) => badge(state, `${whole(states[state])} ${words(state)}`)),
  );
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

function tiles(found) {
  const filter = (state, label, count = found.states[state] ?? 0) => {
    const pressed = setting("state") === state;
    const attributes = {
      type: "button",
      "aria-pressed": String(pressed),
      onclick: () => change({ state: pressed ? "" : state }),
    };
    return h("button.tile", attributes, count ? badge(state, label) : label, h("b", {}, whole(count)));
  };
  const states = [filter("running", "Running"), filter("queued", "Queued"), filter("completed", "Completed")];
  return h("div.tiles", {}, filter("attention", "Need attention", found.needing_attention), states);
}

function lists(found) {
  if (!found.matching.arms) return h("div.card", {}, nothingMatches());
  const campaigns = [
    sorts("name", {
      title: "Campaign",
      class: "wraps wide",
      bare: true,
      cell: (each) => h("a.name", { href: campaignPath(each.name) }, each.name),
    }),
    { title: "Arms", class: "wraps", bare: true, cell: (each) => stateCounts(each.states) },
    sorts("progress", {
      title: "Progress",
      cell: (each) => [
        percent(each.progress),
        meter(each.progress, each.states.running ? "running" : each.progress < 1 ? "queued" : "completed"),
      ],
    }),
    ...figureColumns((each) => each.loss),
  ];
  const arms = [
    sorts("name", {
      title: "Arm",
      class: "wraps wide",
      bare: true,
      cell: (arm) => [armLink(arm, arm.name), h("small.clamp.one.muted", { title: arm.campaign }, arm.campaign)],
    }),
    ...armColumns(),
    {
      title: "Reason",
      class: "wraps",
      bare: true,
      cell: (arm) => [silence(arm), h("span.clamp.muted", { title: arm.reason }, prose(arm.reason))],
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
          badge(arm.state),
          h("span.muted", {}, `at update ${whole(arm.update)}, ${ago(arm.changed_at)}`),
        ),
        h("p.clamp", { title: arm.reason }, prose(arm.after?.state === "failed" ? arm.after.reason : arm.reason)),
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
