import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { change, setting } from "./view.js";
import { card, choice } from "./widgets.js";

const FIRST_LINES = 300;
const MOST_TEXT = 400_000;
const PIECES_AT_ONCE = 8;
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)?)|[\x00-\x08\x0b\x0c\x0e-\x1f]/g;

export class Logs {
  constructor(path) {
    this.path = path;
    this.options = h("div.row");
    this.note = h("p.muted");
    this.node = h("pre.log", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "The output" });
    this.card = card("Logs", this.options, this.note, this.node);
  }

  async follow(arm, attempt) {
    const started = attempt.allocations
      .filter((each) => each.started_at)
      .map((each) => [String(each.number), `${each.number}: job ${each.job_id}`]);
    const sources = [
      ...Array.from({ length: arm.logs }, (_, rank) => [rank ? String(rank) : "", String(rank)]),
      ["supervisor", "Supervisor"],
    ];
    const valid = (name, options) => (options.some(([value]) => value === setting(name)) ? setting(name) : "");
    const [allocation, rank] = [valid("allocation", started), valid("rank", sources)];
    patch(
      this.options,
      choice("Allocation", [["", "All"], ...started], allocation, (value) => change({ allocation: value })),
      choice("Rank or node", sources, rank, (value) => change({ rank: value })),
    );
    const query = { attempt: attempt.number, allocation, ...(rank === "supervisor" ? { supervisor: true } : { rank }) };
    if (JSON.stringify(query) !== this.mark) this.start(JSON.stringify(query));
    let problem = null;
    try {
      await this.read(query);
    } catch (error) {
      if (error.status !== 404) throw error;
      problem = error.message;
    }
    this.node.hidden = !this.node.firstChild;
    patch(this.note, problem ?? (this.node.hidden && "There is no output here yet."));
  }

  start(mark) {
    [this.mark, this.cursor, this.shown] = [mark, null, null];
    this.node.replaceChildren();
  }

  async read(query) {
    for (let count = 0; count < PIECES_AT_ONCE; count++) {
      const piece = await get(`${this.path}/logs`, { ...query, cursor: this.cursor, tail: FIRST_LINES });
      this.cursor = piece.cursor;
      if (piece.text) this.append(piece);
      if (!piece.more) return;
    }
  }

  append(piece) {
    const { node } = this;
    const atTheEnd = node.scrollHeight - node.scrollTop - node.clientHeight < 40;
    node.hidden = false;
    if (piece.allocation !== this.shown) node.append(h("b", {}, `Allocation ${piece.allocation}, job ${piece.job_id}`));
    this.shown = piece.allocation;
    // A progress bar writes over its own line, which may have begun in the piece before.
    const open =
      node.lastChild instanceof Text && !node.lastChild.data.endsWith("\n")
        ? node.removeChild(node.lastChild).data
        : "";
    const lines = (open + piece.text.replace(ESCAPES, ""))
      .split("\n")
      .map((line) => line.slice(line.slice(0, -1).lastIndexOf("\r") + 1));
    node.append(
      ...[
        lines
          .slice(0, -1)
          .map((line) => `${line}\n`)
          .join(""),
        lines.at(-1),
      ].filter(Boolean),
    );
    for (let length = node.textContent.length; length > MOST_TEXT && node.childNodes.length > 2;)
      length -= node.removeChild(node.firstChild).textContent.length;
    if (atTheEnd) node.scrollTop = node.scrollHeight;
  }
}
