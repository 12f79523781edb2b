// The API's main jobs, as commands to copy.

import { address } from "./api.js";
import { h, patch } from "./dom.js";
import { prose } from "./messages.js";
import { card } from "./widgets.js";

const CAMPAIGN = "/campaigns/$CAMPAIGN";
const ARM = `${CAMPAIGN}/arms/$ARM`;
const FILE = `"spec": {"include": ["campaign.yaml"]}, "base_dir": "'"$FOLDER"'"`;
const VARIABLES = `FOLDER=/home/me/project  # on the service's host, with campaign.yaml
CAMPAIGN=my-campaign ARM=my-arm  # percent-encoded
read -rsp "Token: " TRAINONCE_TOKEN`;

/** The token goes in by standard input, since every user of a host can read a command's arguments. */
function curl(path, ...options) {
  const token = '-H @- <<< "Authorization: Bearer $TRAINONCE_TOKEN"';
  return [`curl -sS "${location.origin}${address(path)}"`, ...options, token].join(" \\\n  ");
}

const json = (body) => ['-H "Content-Type: application/json"', `-d '{${body}}'`];

const EXAMPLES = [
  ["Plan a file, and queue nothing", curl("/campaigns", ...json(`${FILE}, "dry_run": true`))],
  ["Submit a file", curl("/campaigns", ...json(FILE))],
  ["List a campaign's arms", curl("/arms?name=$CAMPAIGN")],
  ["Show an arm", curl(ARM)],
  ["Get a campaign's results", curl("/results.csv?name=$CAMPAIGN")],
  ["Get an arm's metrics", curl(`${ARM}/updates.csv`)],
  ["Download an arm's log", curl(`${ARM}/logs.txt`)],
  ["Search an arm's log", curl(`${ARM}/logs.txt?search=error`)],
  ["Cancel an arm", curl(`${ARM}/cancel`, "-X POST")],
  ["Amend an arm", curl(`${ARM}/amend`, ...json('"set": ["resources.time=12h"]'))],
  ["Resume an arm", curl(`${ARM}/resume`, "-X POST")],
  ["Follow the events", curl("/events/stream?after=0", "--no-buffer")],
];

export function examples() {
  const whence =
    "On the service's host, `trainonce token create NAME` prints a token that may only read. " +
    "One from `trainonce token create NAME --write` may also submit and change arms, and so run any command " +
    "as the service's user. The owner's is in the file that `trainonce serve` names when it starts.";
  return [
    card("Where a token comes from", null, h("p", {}, prose(whence)), example(["Set these first, in bash", VARIABLES])),
    card("Examples", null, h("div.halves", {}, EXAMPLES.map(example))),
  ];
}

function example([title, command]) {
  const [text, outcome] = [h("pre", {}, command), h("span.muted", { role: "status" })];
  const onclick = async () => {
    patch(outcome, (await copy(text)) ? "Copied" : "Selected: copy it with your keyboard");
    setTimeout(() => patch(outcome), 4000);
  };
  const button = h("button", { type: "button", "aria-label": `Copy: ${title}`, onclick }, "Copy");
  const head = h("div.row.apart", {}, h("h3", {}, title), h("div.row.close", {}, outcome, button));
  return h("div.example", { role: "group", "aria-label": title }, head, text);
}

async function copy(node) {
  try {
    await navigator.clipboard.writeText(node.textContent);
    return true;
  } catch {
    getSelection().selectAllChildren(node); // over plain HTTP, only localhost has a clipboard
    return document.execCommand("copy");
  }
}
