// The dialog of a verb: it asks, shows what will happen, acts on each arm, and says what became of each.

import { ApiError } from "./api.js";
import { h, patch } from "./dom.js";
import { plural, whole } from "./format.js";
import { refresh } from "./live.js";
import { prose } from "./messages.js";
import { badge } from "./widgets.js";

const UNKNOWN = "It may or may not have been done. Look at the arm before you try again.";

export const fullName = (arm) => `${arm.campaign}/${arm.name}`;
export const named = (arms) => (arms.length === 1 ? fullName(arms[0]) : plural(arms.length, "arm"));

/** It lies outside `main`, so no drawing of the page touches it. */
export function openDialog(title, ...content) {
  const onclose = () => {
    dialog.remove();
    if (document.activeElement === document.body) document.getElementById("main").focus({ preventScroll: true });
  };
  const dialog = h("dialog.verb", { "aria-label": title, onclose }, h("h2", {}, title), content);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * verb       its name, for the title and the button
 * fields     what it says and asks
 * send       (arm, dryRun) resolves to a `message`, and perhaps `notes`, `detail`, `unchanged`, `bad` or `goTo`
 * together   the same for all arms in one request, which is tried first
 * previews   whether a dry run must be seen first, with the fields as they are now
 * reports    whether its answer is the point, so that the dialog stays open
 * refused    hears the words of each refusal
 */
export function ask(arms, verb) {
  new VerbDialog(arms, { previews: () => false, ...verb }).open();
}

class VerbDialog {
  constructor(arms, verb) {
    Object.assign(this, { arms, verb, left: arms, done: [], edits: 0, busy: false, planned: null });
    this.single = arms.length === 1;
    this.outcomes = h("div.outcomes", { "aria-live": "polite" });
    this.go = h("button.primary", { class: verb.dangerous ? "danger" : "" });
    this.back = h("button", { type: "button", onclick: () => this.dialog.close() }, "Go back");
  }

  open() {
    const { arms, verb } = this;
    const onsubmit = (event) => (event.preventDefault(), this.busy || this.proceed());
    const oninput = () => {
      this.edits += 1;
      if (this.planned) this.show([]);
      this.planned = null;
      this.label();
    };
    this.fields = h("div", {}, verb.fields);
    const buttons = h("div.row.close.end", {}, this.back, this.go);
    this.form = h("form", { onsubmit, oninput }, whichArms(arms), this.fields, this.outcomes, buttons);
    this.dialog = openDialog(`${verb.verb} ${named(arms)}`, this.form);
    this.label();
    if (verb.previews() && this.form.checkValidity()) this.proceed();
  }

  label() {
    const count = (this.planned ?? this.left).length;
    const act = `${this.verb.verb} ${this.single ? "the arm" : plural(count, "arm")}`;
    patch(this.go, this.verb.previews() && !this.planned ? "Show what will happen" : act);
    this.go.setAttribute("aria-disabled", this.busy); // `disabled` would lose the focus
  }

  async proceed() {
    const [dryRun, edits] = [this.verb.previews() && !this.planned, this.edits];
    this.busy = true;
    this.label();
    const outcomes = await this.sendAll(this.planned ?? this.left, dryRun);
    this.busy = false;
    const passed = outcomes.filter((each) => !each.error);
    if (dryRun) {
      const current = edits === this.edits;
      this.planned = current && passed.length ? passed.map((each) => each.arm) : null;
      this.show(current ? outcomes : [], true);
    } else {
      this.planned = null;
      this.done.push(...passed);
      this.left = this.left.filter((arm) => !passed.some((each) => each.arm === arm));
      this.conclude(outcomes.filter((each) => each.error));
    }
    this.label();
    if (this.single && outcomes[0]?.error && !(dryRun && this.verb.dangerous)) this.toMend()?.focus();
  }

  /** One after another, since each asks the scheduler. Closing the dialog spares those that have not begun. */
  async sendAll(arms, dryRun) {
    const { send, together, refused } = this.verb;
    const progress = (text) => patch(this.outcomes, h("p.muted", {}, dryRun ? "Checking" : "Working", text, "…"));
    progress("");
    if (together && arms.length > 1) {
      try {
        return (await together(arms, dryRun)).map((result, index) => ({ arm: arms[index], dryRun, ...result }));
      } catch (error) {
        if (!isRefusal(error)) return arms.map((arm) => ({ arm, dryRun, error }));
      }
    }
    const outcomes = [];
    for (const arm of arms) {
      if (!this.dialog.open) break;
      if (!this.single) progress(` on ${whole(outcomes.length + 1)} of ${whole(arms.length)}`);
      try {
        outcomes.push({ arm, dryRun, ...(await send(arm, dryRun)) });
      } catch (error) {
        if (!(error instanceof ApiError)) console.error(error);
        outcomes.push({ arm, dryRun, error });
        refused?.(error.message);
      }
    }
    return outcomes;
  }

  conclude(failures) {
    const [first] = [...failures, ...this.done];
    if (this.single && first.goTo) return leaveFor(first.goTo, wordsOf(first));
    refresh();
    if (this.single && (!this.dialog.open || !(first.error || this.verb.reports))) {
      this.dialog.close();
      return say([prose(wordsOf(first)), first.link && [" ", first.link]], Boolean(first.error || first.notes?.length));
    }
    if (!this.dialog.open) return say(`${this.verb.verb}: ${tally([...this.done, ...failures], this.arms)}`, true);
    this.show(failures);
    if (this.done.length) patch(this.back, "Close");
    if (this.left.length) return;
    this.fields.hidden = this.go.hidden = true;
    this.back.focus();
  }

  show(outcomes, dryRun = false) {
    const all = [...outcomes.filter((each) => each.error), ...outcomes.filter((each) => !each.error), ...this.done];
    const heading = dryRun
      ? outcomes.some((each) => !each.error) && "What will happen"
      : !this.single && all.length > 0 && tally(all, this.arms);
    const item = (each) =>
      h("li", {}, h("div.row", {}, h("span.name", {}, fullName(each.arm)), verdict(each)), account(each));
    patch(this.outcomes); // so that the same alert is read out again
    patch(
      this.outcomes,
      heading && h("h3", {}, heading),
      this.single ? all.map(account) : h("ul", { "aria-label": "Results" }, all.map(item)),
    );
    this.go.scrollIntoView({ block: "nearest" });
  }

  toMend() {
    return this.form.querySelector("[data-wanted]") ?? this.form.querySelector("[autofocus]");
  }
}

/** Those that the page does not list come first, so that none is acted on unseen. */
function whichArms(arms) {
  const unlisted = arms.filter((arm) => arm.unlisted);
  const names = (some) => h("div.names", {}, some.map(fullName).join(", "));
  return [
    unlisted.length > 0 && [h("p", {}, badge("warning", "Selected, but not listed now:")), names(unlisted)],
    arms.length > Math.max(1, unlisted.length) && names(arms.filter((arm) => !arm.unlisted)),
  ];
}

// With 503 the service itself says what it could not do. Other errors of its own or of a proxy say nothing.
const isRefusal = (error) => (error?.status >= 400 && error.status < 500) || error?.status === 503;
const isLost = ({ error, dryRun }) => Boolean(error) && !isRefusal(error) && !dryRun;

function wordsOf(outcome) {
  if (isLost(outcome)) return `${outcome.error.status ? outcome.error.message : "No reply came."} ${UNKNOWN}`;
  return outcome.error?.message ?? [outcome.message, ...(outcome.notes ?? [])].join(" ");
}

function account(outcome) {
  if (outcome.error) return h("p", { role: "alert", class: isLost(outcome) ? "" : "error" }, prose(wordsOf(outcome)));
  const notes = (outcome.notes ?? []).map((note) => h("p.muted", {}, prose(note)));
  return [h("p", {}, prose(outcome.message), outcome.link && [" ", outcome.link]), notes, outcome.detail];
}

function verdict(outcome) {
  if (outcome.error) return isRefusal(outcome.error) ? badge("failed", "refused") : badge("warning", "no reply");
  if (outcome.unchanged) return badge("unused", "unchanged");
  return !outcome.dryRun && (outcome.bad ? badge("warning", outcome.bad) : badge("completed", "done"));
}

function tally(outcomes, arms) {
  const count = (test) => outcomes.filter(test).length;
  const parts = [
    [count((each) => !each.error && !each.unchanged && !each.bad), "done"],
    [count((each) => each.bad), "in need of a look"],
    [count((each) => each.unchanged), "unchanged"],
    [count((each) => isRefusal(each.error)), "refused"],
    [count(isLost), "with no reply"],
    [arms.length - outcomes.length, "left out"],
  ];
  return parts.flatMap(([number, what]) => (number ? [`${whole(number)} ${what}`] : [])).join(", ");
}

let fading = 0;

export function say(message, atLength = false) {
  const said = document.getElementById("said");
  const dismiss = h("button", { type: "button", onclick: () => patch(said) }, "Dismiss");
  patch(said, h("span", {}, message), atLength && dismiss);
  clearTimeout(fading);
  fading = setTimeout(() => patch(said), atLength ? 60_000 : 8000);
}

/** This page is of an arm that is no longer there, so Back should not return to it. */
function leaveFor(address, message) {
  sessionStorage.setItem("farewell", message);
  location.replace(address);
}

const farewell = sessionStorage.getItem("farewell");
sessionStorage.removeItem("farewell");
if (farewell) say(prose(farewell), true);
