import { lines } from "./actions.js";
import { campaignPath, post } from "./api.js";
import { h, patch } from "./dom.js";
import { plural, whole } from "./format.js";
import { badge, card, empty, field, table } from "./widgets.js";

const SHOWN = 200;
const IF_CHANGED = {
  list: "List what differs",
  amend: "Apply the settings (--amend)",
  accept: "Take all of it, and go on from the checkpoint (--accept)",
  restart: "Take all of it, and begin from zero (--restart)",
};

export default function submit(main) {
  document.title = "Submit · trainonce";
  const path = h("input.mono", {
    required: true,
    pattern: "\\s*\\/.*",
    title: "An absolute path, which starts with /",
    placeholder: "/home/me/project/campaign.yaml",
    value: localStorage.getItem("campaign"),
    spellcheck: "false",
  });
  const text = h("textarea", { rows: 8, spellcheck: "false" });
  const changes = h("textarea", { rows: 2, placeholder: "resources.time=12h", spellcheck: "false" });
  const [only, duplicate, hold] = [
    h("textarea", { rows: 1, spellcheck: "false" }),
    h("input"),
    h("input", { type: "checkbox" }),
  ];
  const ifChanged = h(
    "select",
    {},
    Object.entries(IF_CHANGED).map(([value, label]) => h("option", { value }, label)),
  );
  const why = h("input");
  const result = h("div", { "aria-live": "polite", tabindex: -1 });
  const idle = () => (
    (asked = null),
    patch(
      result,
      card(
        "The plan",
        null,
        empty("Nothing is planned yet", "Nothing is recorded or queued until you have seen the plan and confirmed it."),
      ),
    )
  );
  let asked = null;

  const request = () => {
    const place = path.value.trim();
    const source = text.value.trim()
      ? { spec: text.value, base_dir: place, file: "the text" }
      : { spec: { include: [place] }, base_dir: place.replace(/\/?[^/]*$/, "") || "/", file: "The file" };
    return {
      ...source,
      set: lines(changes.value),
      arms: lines(only.value),
      hold: hold.checked,
      duplicate: duplicate.value.trim() || null,
      amend: ifChanged.value === "amend",
      accept: ifChanged.value === "accept" ? why.value.trim() : null,
      restart: ifChanged.value === "restart",
    };
  };
  const send = async (body, then) => {
    patch(result, card("The plan", null, empty("Reading the code and the inputs…")));
    asked = body;
    try {
      const plan = await post("/campaigns", body);
      if (asked === body || !body.dry_run) then(plan);
    } catch (error) {
      patch(result, card("That was refused", null, h("pre.error", { role: "alert" }, error.message)));
    }
    result.focus();
  };
  const onsubmit = (event) => {
    event.preventDefault();
    localStorage.setItem("campaign", path.value);
    const body = request();
    const confirm = (planned) =>
      send({ ...body, confirm: planned.fingerprint }, (plan) => location.assign(campaignPath(plan.campaign)));
    send({ ...body, dry_run: true }, (plan) =>
      patch(
        result,
        planCard(plan, body.hold, () => confirm(plan)),
      ),
    );
  };

  const form = h(
    "form",
    { onsubmit, oninput: idle },
    field(
      "Campaign file",
      path,
      "An absolute path on the service's host. If you paste the text below, give the folder that its paths start from.",
    ),
    field("Or its text", text),
    field("Overrides", changes, "One KEY=VALUE on each line."),
    field("Only these arms", only, "One on each line. By default, all."),
    field("If a recorded arm differs", ifChanged),
    field("Reason to accept", why, "Only to go on from a checkpoint with other code or science. It goes on record."),
    field("Reason for a duplicate", duplicate, "Only if a twin of an existing arm is wanted. It goes on record."),
    h("label.check", {}, hold, "Hold: record the arms, and queue them at resume"),
    h("div.row.end", {}, h("button", {}, "Show the plan")),
  );
  main.append(
    h("div.stack", {}, h("h1", {}, "Submit a campaign"), h("div.halves", {}, h("div.card", {}, form), result)),
  );
  idle();
  main.dataset.drawn = "";
}

function planCard(plan, hold, confirm) {
  const fresh = plan.arms.filter((arm) => arm.new || arm.action);
  const columns = [
    { title: "Arm", class: "wraps", bare: true, cell: (arm) => h("span.name", {}, arm.name) },
    {
      title: "Action",
      bare: true,
      cell: (arm) => (arm.new ? (hold ? "hold" : "queue") : (arm.action ?? badge(arm.state, `already ${arm.state}`))),
    },
    { title: "Until", class: "number", cell: (arm) => whole(arm.until) },
    { title: "Resources", class: "wraps", bare: true, cell: (arm) => `${arm.cluster}: ${arm.resources}` },
  ];
  const remarks = new Map();
  for (const arm of plan.arms) {
    const lacking = Map.groupBy(arm.new ? arm.promises.filter((each) => !each.holds) : [], (each) => each.note);
    const promised =
      arm.new &&
      `Promised: ${arm.promises
        .filter((each) => each.holds)
        .map((each) => each.name)
        .join("; ")}.`;
    const all = [
      promised,
      ...[...lacking].map(
        ([note, promises]) => `Not promised: ${promises.map((each) => each.name).join("; ")} (${note}).`,
      ),
      ...arm.notes,
    ];
    for (const remark of all.filter(Boolean))
      (remarks.get(remark) ?? remarks.set(remark, []).get(remark)).push(arm.name);
  }
  const whose = (names) =>
    names.length < plan.arms.length &&
    h("strong", {}, `${names.length > 3 ? plural(names.length, "arm") : names.join(", ")}: `);
  const go = h(
    "button.primary",
    { type: "button", onclick: confirm },
    `${fresh.some((arm) => arm.action) ? "Apply to" : hold ? "Record" : "Queue"} ${plural(fresh.length, "arm")}`,
  );
  return card(
    "The plan",
    h(
      "span.muted",
      {},
      `${plan.campaign}: ${plural(plan.arms.length, "arm")}${plan.arms.length > SHOWN ? `, the first ${SHOWN} shown` : ""}`,
    ),
    table("The plan", columns, plan.arms.slice(0, SHOWN), (arm) => arm.name, "tall"),
    [...remarks].slice(0, SHOWN).map(([remark, names]) => h("p", {}, whose(names), remark)),
    fresh.length > 0 &&
      h("details", {}, h("summary", {}, `The job script of ${fresh[0].name}`), h("pre", {}, fresh[0].script)),
    h("div.row.end", {}, fresh.length ? go : "Nothing is new, so nothing would be queued."),
  );
}
