// The steps of the Submit page: plan, confirm, and learn what came of it.

import { post } from "./api.js";
import { h } from "./dom.js";
import { prose } from "./messages.js";
import { me } from "./session.js";
import { PASTED, SubmitForm } from "./submit-form.js";
import { doneCard, planCard, toDo } from "./submit-plan.js";
import { card, empty } from "./widgets.js";

const SLOW = 4000;
const RETRY = 2000;
const PROBLEMS_SHOWN = 50;

export default async function submit(main) {
  document.title = "Submit · trainonce";
  const caller = await me;
  const content = caller?.may_write === false ? readOnly(caller) : new Submission().node;
  main.append(h("div.stack", {}, h("h1", {}, "Submit a campaign"), content));
  main.dataset.drawn = "";
}

function readOnly({ name }) {
  const how = prose("To submit, sign out, and in again with a token from `trainonce token create NAME --write`.");
  return h("div.card", {}, empty(`The token ${name} may only read`, how));
}

/** After a server's error, some of the work may have been done. */
const isAnAnswer = (error) => error.status >= 400 && error.status < 500;

class Submission {
  constructor() {
    this.form = new SubmitForm(
      () => this.unsettled || this.idle(),
      (body) => this.plan(body),
    );
    this.result = h("div.outcome", { "aria-live": "polite", tabindex: -1 });
    this.node = h("div.halves", {}, h("div.card", {}, this.form.node), this.result);
    const sent = JSON.parse(sessionStorage.getItem("sent"));
    if (sent) this.findOut(sent);
    else this.idle();
  }

  /** Returns a test of whether this is still what is shown, so that a late answer replaces nothing newer. */
  show(content, focus = true) {
    this.result.replaceChildren(content);
    if (focus) this.result.focus();
    return () => this.result.firstChild === content;
  }

  idle() {
    const promise = "Nothing is recorded or queued until you have seen the plan and confirmed it.";
    this.show(card("The plan", null, empty("Nothing is planned yet", promise)), false);
  }

  wait(title, doing) {
    const note = h("span");
    setTimeout(() => note.append("There is no answer yet: the work is large, or the service is stuck."), SLOW);
    return this.show(card(title, null, empty(doing, note)));
  }

  /** Kept until its outcome is known, so that a reload in between still finds out. */
  remember(sent) {
    this.unsettled = Boolean(sent);
    sessionStorage.removeItem("sent");
    try {
      if (sent) sessionStorage.setItem("sent", JSON.stringify(sent));
    } catch {
      // It is too large to keep, and only a reload would miss it.
    }
  }

  async plan(body) {
    this.remember(null);
    const current = this.wait("The plan", "Reading the code and the inputs…");
    try {
      const plan = await post("/campaigns", { ...body, dry_run: true });
      const sent = { body, confirm: plan.fingerprint, names: toDo(plan).map((arm) => arm.name) };
      if (current()) this.show(planCard(plan, body.hold, () => this.send(sent)));
    } catch (error) {
      if (!current()) return;
      if (isAnAnswer(error)) this.refuse(error);
      else this.show(trouble("No plan was made", prose(error.message), " Nothing was recorded or queued."));
    }
  }

  async send(sent, again = false) {
    this.remember(sent);
    const current = this.wait("Submitting", "Recording the arms…");
    try {
      const plan = await post("/campaigns", { ...sent.body, confirm: sent.confirm });
      if (current()) this.done(plan, sent);
    } catch (error) {
      if (!current()) return;
      // If the first try has got through meanwhile, the plan is no longer the confirmed one.
      if (!isAnAnswer(error) || (again && error.status === 409)) this.findOut(sent, error.message);
      else this.refuse(error);
    }
  }

  /** A dry run says what is still to do, and does nothing that the user may have given up on. */
  async findOut(sent, why = "The page was left before the answer came.") {
    this.remember(sent);
    const title = "It is not known whether that was submitted";
    const current = this.show(trouble(title, prose(why), " Finding out… Submitting again never queues an arm twice."));
    while (current()) {
      try {
        const plan = await post("/campaigns", { ...sent.body, dry_run: true });
        if (current()) this.settle(plan, sent);
      } catch (error) {
        if (!isAnAnswer(error)) await new Promise((resolve) => setTimeout(resolve, RETRY));
        else if (current()) {
          this.remember(null);
          const overview = h("a", { href: "/" }, "Look for the arms on the overview.");
          this.show(trouble(title, "Asking again was refused: ", prose(error.message), " ", overview));
        }
      }
    }
  }

  settle(plan, sent) {
    if (!toDo(plan).length) return this.done(plan, sent, "The answer was lost, but the service has them on record.");
    this.remember(null);
    const rest = planCard(plan, sent.body.hold, () => this.send({ ...sent, confirm: plan.fingerprint }, true));
    const detail = "This is still to do. Confirming it again never queues an arm twice.";
    this.show(h("div.stack", {}, trouble("That has not been submitted so far", detail), rest));
  }

  done(plan, { names }, preface) {
    this.remember(null);
    this.show(doneCard(plan, names, preface));
  }

  refuse({ message, problems }) {
    const { editor } = this.form;
    const inTheText = ({ file, line }) => file === PASTED && line;
    const place = ({ file, line }) =>
      inTheText({ file, line })
        ? h("button.link", { type: "button", onclick: () => editor.select(line) }, `Line ${line}`)
        : h("strong", {}, file.replace(/^--set /, "Overrides, "), line && `, line ${line}`);
    const items = problems.slice(0, PROBLEMS_SHOWN).map((each) => h("li", {}, place(each), ": ", prose(each.message)));
    const more = problems.length > items.length && h("li", {}, `And ${problems.length - items.length} more.`);
    const why = items.length ? h("ul", {}, items, more) : prose(message.replace(" (base_dir)", ""));
    this.remember(null);
    editor.mark(problems.filter(inTheText).map((each) => each.line));
    this.show(card("That was refused", null, h("div.error", { role: "alert" }, why)));
  }
}

const trouble = (title, ...detail) => card(title, null, h("p", { role: "alert" }, detail));
