import { actionButtons } from "./actions.js";
import { armPath, campaignPath, get } from "./api.js";
import { ArmChart, PHASES } from "./arm-chart.js";
import { allocations, checkpoints, contract, evaluations, events, settings, shapes } from "./arm-records.js";
import { clusters } from "./clusters.js";
import { h, patch } from "./dom.js";
import { ago, duration, hours, minute, number, percent, whole } from "./format.js";
import { labels, linkTo, reasonOf, stateOf } from "./listing.js";
import { keepDrawing } from "./live.js";
import { setting } from "./view.js";
import { Logs } from "./logs.js";
import { prose } from "./messages.js";
import { badge, card, meter, swatch, tile, tone } from "./widgets.js";

export default function armPage(main, campaign, name) {
  document.title = `${name} · ${campaign} · trainonce`;
  const path = armPath({ campaign, name });
  const [head, records, rest] = [h("div.stack"), h("div.stack"), h("div.stack")];
  const [chart, logs] = [new ArmChart(path), new Logs(path)];
  const details = h("div.stack", {}, chart.card, records, logs.card, rest);
  main.append(h("div.stack", {}, head, details));

  keepDrawing(main, async (checked) => {
    await checked;
    const lost = clusters().some((each) => each.problem) && (await remembered(campaign, name));
    details.hidden = Boolean(lost);
    if (lost) return patch(head, heading(lost), outOfReach(lost));
    const armAndCurves = async () => {
      const arm = await get(path);
      const attempt = arm.attempts[setting("attempt") - 1] ?? arm.attempts.at(-1);
      await Promise.all([chart.fetch(arm, attempt), logs.follow(arm, attempt)]);
      return [arm, attempt];
    };
    const [[arm, attempt], timeline, told, checks] = await Promise.all([
      armAndCurves(),
      get(`${path}/timeline`),
      get(`${path}/events`, { tail: setting("events", 100), limit: 10_000 }),
      get(`${path}/events`, { tail: 100, kind: ["boundary", "fell_back"] }),
    ]);
    patch(
      head,
      heading(arm),
      trouble(arm),
      tiles(arm, timeline),
      attempt !== arm.attempts.at(-1) &&
        h(
          "p.muted",
          {},
          `The curves, allocations, contract and logs below are of attempt ${attempt.number}. All else is of the newest.`,
        ),
    );
    const ownChecks = checks.filter((event) => event.attempt === attempt.number);
    patch(
      records,
      usage(timeline),
      shapes(arm),
      allocations(arm, attempt),
      evaluations(attempt),
      h("div.halves", {}, checkpoints(arm), contract(attempt, ownChecks)),
    );
    patch(rest, h("div.halves", {}, events(told), settings(arm)));
    chart.draw(arm, attempt, timeline);
  });
}

async function remembered(campaign, name) {
  const arms = await get("/arms", { name: `${campaign}/${name}`, archived: true });
  return arms.find((arm) => arm.name === name && arm.as_of);
}

function outOfReach(arm) {
  const progress = arm.until && [`of ${whole(arm.until)}`, meter(arm.update / arm.until, arm.state)];
  return [
    h(
      "div.card.callout.warn",
      {},
      h("p", {}, `${arm.cluster} cannot be reached, so this is the arm as it was ${ago(arm.as_of)}.`),
      h("p", {}, "Its jobs do not need this machine. Its curves, logs and verbs are back when the cluster is."),
    ),
    h(
      "div.tiles",
      {},
      tile("Update", whole(arm.update), progress),
      tile("Loss", number(arm.metrics.loss)),
      tile("GPU hours", hours(arm.gpu_hours)),
    ),
  ];
}

function heading(arm) {
  const trail = h(
    "div",
    {},
    h("a", { href: "/" }, "Overview"),
    h("span.muted", {}, " / "),
    h("a", { href: campaignPath(arm.campaign) }, arm.campaign),
  );
  const title = h(
    "div.row",
    {},
    h("h1", {}, arm.name),
    h("span", { id: "state", "aria-live": "polite" }, stateOf(arm)),
    clusters().length > 0 && h("span.muted", {}, `on ${arm.cluster}`),
    labels(arm),
  );
  const after =
    arm.after &&
    h("p", {}, badge(arm.after.state, `after: ${arm.after.state}`), " ", h("span.muted", {}, prose(arm.after.reason)));
  return h(
    "div",
    {},
    trail,
    h("div.row.apart", {}, title, !arm.as_of && actionButtons(arm)),
    !arm.next_step && !arm.setback && h("p.muted", {}, prose(arm.reason)),
    arm.origin &&
      h(
        "p.muted",
        {},
        `A branch from ${arm.origin.update ? `update ${whole(arm.origin.update)}` : "the end"} of `,
        linkTo(arm.origin.arm),
      ),
    arm.note && h("p.note", {}, arm.note),
    after,
  );
}

function trouble(arm) {
  const last = arm.attempts
    .at(-1)
    .allocations.findLast((each) => each.log.length || (each.first_update && !arm.setback));
  const where =
    last &&
    [`allocation ${last.number}`, last.failed_rank != null && `rank ${last.failed_rank}`, last.failed_node]
      .filter(Boolean)
      .join(", ");
  const lines = last?.log.length > 0 && [
    h("p.muted", {}, `From the log of ${where}:`),
    h("pre", {}, last.log.join("\n")),
  ];
  const evaluation = arm.attempts.at(-1).evaluations.find((each) => each.counts && each.state === "failed");
  const warnings = arm.warnings.map((warning) => h("p", {}, badge("warning", "Warning"), " ", prose(warning)));
  return h(
    "div.stack",
    {},
    (arm.next_step || arm.setback) &&
      h(
        "div.card.callout",
        { class: arm.state === "failed" ? tone("failed") : "warn" },
        h("p", {}, prose(reasonOf(arm))),
        arm.next_step && h("p", {}, h("strong", {}, "Next: "), prose(arm.next_step)),
        evaluation && h("p", {}, `The evaluation of update ${whole(evaluation.update)}: `, prose(evaluation.reason)),
        lines,
      ),
    warnings.length > 0 && h("div.card.callout.warn", {}, warnings),
  );
}

function tiles(arm, timeline) {
  return h(
    "div.tiles",
    {},
    tile(
      "Update",
      whole(arm.update),
      arm.until && [`of ${whole(arm.until)}`, meter(arm.update / arm.until, arm.state)],
    ),
    tile("Loss", number(arm.metrics.loss), arm.metrics.lr != null && `at a rate of ${number(arm.metrics.lr)}`),
    arm.expected_start &&
      tile(
        "Expected start",
        minute(arm.expected_start),
        arm.expected_by === "waits" ? "by its own waits" : "by Slurm's estimate",
      ),
    tile(
      "Time left",
      duration(arm.seconds_left),
      arm.expected_finish && `to finish about ${minute(arm.expected_finish)}`,
    ),
    tile(
      "Goodput",
      percent(timeline.goodput),
      timeline.allocated > 0 && `of ${duration(timeline.allocated)} allocated`,
    ),
    tile(
      "In the queue",
      arm.queued_seconds && duration(arm.queued_seconds),
      arm.queued_ahead_seconds >= 1 && `${duration(arm.queued_ahead_seconds)} of it while a job ran`,
    ),
    tile("GPU hours", hours(arm.gpu_hours), arm.max_gpu_hours && `of a budget of ${number(arm.max_gpu_hours)}`),
  );
}

function usage({ seconds, allocated }) {
  if (!allocated) return h("div");
  const phases = ["training", "starting", "saving", "redone", "other"].filter((phase) => seconds[phase] > 0);
  const bar = phases.map((phase) =>
    h("i", { style: `flex: ${seconds[phase] / allocated}; background: ${PHASES[phase].colour}` }),
  );
  const entry = (phase) =>
    h(
      "span",
      {},
      swatch(PHASES[phase].colour),
      `${PHASES[phase].meaning} `,
      h("span.muted", {}, `${duration(seconds[phase])}, ${percent(seconds[phase] / allocated)}`),
    );
  const aside = h("span.muted", {}, "Time in the queue is not allocated");
  return card(
    "Where the allocated time went",
    aside,
    h("div.usage", { "aria-hidden": "true" }, bar),
    h("div.row", {}, phases.map(entry)),
  );
}
