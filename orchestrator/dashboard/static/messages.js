// The service's messages, as a page says them. They are written for the command line, so their commands and flags
// become the page's own controls. A flag counts only in one of our own phrases, since users' text has flags too.

import { h } from "./dom.js";

/** The labels of the fields that messages name. */
export const CONTROLS = {
  changes: "Changes",
  accept: "Reason to accept",
  duplicate: "Reason for a duplicate",
  environment: "Record the service's environment",
  skip: "Skip the batches of these updates",
};
export const IF_CHANGED = {
  amend: "Apply the settings that differ",
  accept: "Take all of it, and go on from the checkpoint",
  restart: "Take all of it, and begin from zero",
};
const BUTTONS = { amend: "Amend", resume: "Resume", restart: "Restart", rollback: "Roll back", delete: "Delete" };

const code = (text) => h("code", {}, text);
const quoted = (label) => `“${label}”`;
const control = (name) => quoted(name === "changes" && location.pathname === "/submit" ? "Overrides" : CONTROLS[name]);
const line = (assignment) => [code(assignment), ` under ${control("changes")}`];
const option = (name) => `${quoted(IF_CHANGED[name])} (under “If a recorded arm differs”)`;

function withOptions(verb, assignment, accept, environment) {
  const steps = [
    assignment && ["put ", code(assignment), ` under ${quoted(CONTROLS.changes)}`],
    accept && `give a ${control("accept")}`,
    environment && `tick ${control("environment")}`,
  ].filter(Boolean);
  return [BUTTONS[verb], steps.length > 0 && [" (", steps.map((step, index) => [index > 0 && ", and ", step]), ")"]];
}

function submitAgain(words, name) {
  const unquoted = (word) => word.replace(/'([^']*)'|"(')"/g, "$1$2");
  const [file, arm, ...rest] = words.match(new RegExp(WORD, "g")).map(unquoted);
  const overrides = rest.filter((_, index) => index % 2).map((each) => [code(each), " "]);
  return [
    [h("a", { href: "/submit" }, "Submit"), " ", code(file), ", with ", code(arm), " under “Only these arms”"],
    overrides.length > 0 && [", ", overrides, "under “Overrides”"],
    ` and the choice ${option(name)}`,
  ];
}

const WORD = String.raw`(?:'[^']*'|"'"|[^\s'"\`])+`; // as a shell reads it
const COMMAND = new RegExp(
  `\`(?=trainonce |amend|\\w+ --)(?:trainonce )?(${Object.keys(BUTTONS).join("|")})(?: (?!--)${WORD})?` +
    "(?: --set ([^\\s`]+))?( --accept(?: REASON)?)?( --environment)?`",
);

// Of two that start at the same place, the first wins. Each gets its pattern's groups.
const PHRASES = [
  [/((?:Accepted, |A duplicate, )because: .*|Submitted as a duplicate of .*)/, (theirs) => theirs],
  [/("(?:[^"\\\n]|\\.)*")/, (theirs) => theirs], // a value in a list of differences
  [COMMAND, withOptions],
  [new RegExp(`\`trainonce submit (${WORD}(?: ${WORD})+) --(amend|accept|restart)(?: REASON)?\``), submitAgain],
  [/Add `--accept REASON`/, () => `Give a ${control("accept")}`],
  [/`--accept REASON` takes it and goes on from the checkpoint/, () => `choose ${option("accept")}`],
  [/, and `--restart` begins from zero/, () => `, or ${quoted(IF_CHANGED.restart)}`],
  [/(\. )?`--restart` begins from zero/, (stop) => `${stop ? ". Choose" : "choose"} ${option("restart")}`],
  [/`--(accept|amend|restart)(?: REASON)?`/, option],
  [/`--duplicate REASON`/, () => `a ${control("duplicate")}`],
  [/say why with --duplicate REASON/, () => `give a ${control("duplicate")}`],
  [/(?<=only with |changes, with |, or )--accept REASON/, () => `a ${control("accept")}`],
  [/amended with --accept since/, () => `amended with a ${control("accept")} since`],
  [/(?<=such as )--set ([\w.]+=\w+)/, line],
  [/^--(accept|duplicate) needs a reason/, (name) => `${control(name)} needs a reason`],
  [/^--skip(?= is for| must lie| takes updates|: )/, () => control("skip")],
  [/^--set: /, () => `Under ${control("changes")}: `],
  [/^--set (.*?): /, (assignment) => [line(assignment), ": "]],
  [
    /Amend it with --environment, from a shell/,
    () => `Amend it and tick ${control("environment")}, if the service was started from a shell`,
  ],
  [/`trainonce verify`(?= says why| on it)/, () => "Verify"],
  [/`trainonce show`(?= lists them)/, () => "The arm's page"],
  [/See `trainonce (show|events)`/, (verb) => `See the arm's ${verb === "show" ? "page" : "Events"}`],
  [/`trainonce results`(?= shows)/, () => "The campaign's page"],
  [/`results --group`/, () => "the campaign's page"],
  [
    /`logs --gate --allocation (\d+)` has its report/,
    (number) => `Logs has the “Gate's report” of allocation ${number}`,
  ],
];
const CODE = [/`([^`]+)`/, code];

function rewriter(rules) {
  const any = new RegExp(rules.map(([pattern], index) => `(?<rule${index}>${pattern.source})`).join("|"), "gm");
  const sizes = rules.map(([pattern]) => new RegExp(`${pattern.source}|`).exec("").length);
  return (text) => {
    const parts = [];
    let reached = 0;
    for (const match of text.matchAll(any)) {
      const index = rules.findIndex((_, index) => match.groups[`rule${index}`] !== undefined);
      const first = sizes.slice(0, index).reduce((sum, size) => sum + size, 2);
      parts.push(text.slice(reached, match.index), rules[index][1](...match.slice(first, first + sizes[index] - 1)));
      reached = match.index + match[0].length;
    }
    return [...parts, text.slice(reached)];
  };
}

// The API's page is for programs, which have no controls.
const rewrite = rewriter(location.pathname === "/docs" ? [CODE] : [...PHRASES, CODE]);

/** What stands between backticks and has no control stays as code. */
export const prose = (text) => rewrite(text ?? "");
