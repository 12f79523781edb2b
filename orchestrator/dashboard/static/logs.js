// The Logs card: which log it shows, following its end, reading back, and searching.

import { address, get } from "./api.js";
import { h, patch } from "./dom.js";
import { plural, whole } from "./format.js";
import { LogText } from "./log-text.js";
import { prose } from "./messages.js";
import { change, setting } from "./view.js";
import { card, choice } from "./widgets.js";

const FIRST_LINES = 300;
const EARLIER_LINES = 1000;
const MOST_TEXT = 5_000_000;
const PIECES_AT_ONCE = 8;
const PIECES_BACK_AT_ONCE = 60;
const LONGEST_SEARCH = 500;
const SOURCES = [
  ["", "Output"],
  ["supervisor", "Supervisor"],
  ["gate", "Gate's report"],
];

export class Logs {
  constructor(path) {
    this.path = path;
    this.options = h("div.row");
    this.search = h("div.row.log-tools");
    this.note = h("div.row.log-tools");
    this.text = new LogText();
    this.node = this.text.node;
    this.card = card("Logs", this.options, this.search, this.note, this.node);
  }

  async follow(arm, attempt) {
    const query = { ...this.choose(arm, attempt), search: setting("find").slice(0, LONGEST_SEARCH) };
    if (JSON.stringify(query) !== JSON.stringify(this.reading?.query)) {
      this.reading = { query, cursor: null, goingBack: false, problem: null };
      this.text.clear();
    }
    try {
      await this.readOn(this.reading);
    } catch (error) {
      if (error.status !== 404) throw error;
      this.reading.problem = error.message;
    }
    this.draw();
  }

  /** Draws the choices, and returns what they ask for. */
  choose(arm, attempt) {
    const valid = (name, options) => (options.some(([value]) => value === setting(name)) ? setting(name) : "");
    const started = attempt.allocations
      .filter((each) => each.started_at)
      .map((each) => [String(each.number), `${each.number}: job ${each.job_id}`]);
    const ranks = Array.from({ length: arm.logs }, (_, rank) => [rank ? String(rank) : "", String(rank)]);
    // One that does not exist is asked for all the same, so that the service says which do.
    const evaluation = /^[1-9]\d{0,14}$/.test(setting("evaluation")) ? setting("evaluation") : "";
    const updates = new Set([...attempt.evaluations.map((each) => String(each.update)), evaluation].filter(Boolean));
    const evaluations = [...updates].map((update) => [update, `Evaluation of update ${whole(Number(update))}`]);
    const [source, allocation, rank] = [valid("source", SOURCES), valid("allocation", started), valid("rank", ranks)];
    const onSource = (value) =>
      change({ source: "", evaluation: "", [updates.has(value) ? "evaluation" : "source"]: value });
    patch(
      this.options,
      choice("Source", [...SOURCES, ...evaluations], evaluation || source, onSource),
      !evaluation && [
        choice("Allocation", [["", "All"], ...started], allocation, (value) => change({ allocation: value })),
        arm.logs > 1 && source !== "supervisor" && choice("Rank or node", ranks, rank, (rank) => change({ rank })),
      ],
    );
    const own = { allocation, rank, ...(source && { [source]: true }) };
    return { attempt: attempt.number, ...(evaluation ? { evaluation } : own) };
  }

  async readOn(reading) {
    const { text } = this;
    for (let count = 0; count < PIECES_AT_ONCE && (text.atTheEnd || text.length < MOST_TEXT); count++) {
      const first = !reading.cursor;
      const piece = await get(`${this.path}/logs`, { ...reading.query, cursor: reading.cursor, tail: FIRST_LINES });
      reading.cursor = piece.cursor;
      text.append(piece);
      if (first) [text.start, reading.problem] = [piece.start, null];
      // Not awaited: the rest of the page is kept up to date while a long log is searched.
      if (first && reading.query.search) this.readBack(FIRST_LINES - text.lines);
      if (!piece.more) return;
    }
  }

  async readBack(lines) {
    const { reading, text } = this;
    if (reading.goingBack) return;
    [reading.goingBack, reading.problem] = [true, null];
    const wanted = text.lines + lines;
    const lacks = () => text.start && text.lines < wanted && text.length < MOST_TEXT;
    try {
      for (let count = 0; count < PIECES_BACK_AT_ONCE && lacks(); count++) {
        this.draw();
        const before = text.start;
        const piece = await get(`${this.path}/logs`, { ...reading.query, before, tail: wanted - text.lines });
        if (reading !== this.reading) return;
        if (before === text.start) text.prepend(piece);
      }
    } catch (error) {
      reading.problem = error.message;
    }
    reading.goingBack = false;
    this.draw();
  }

  draw() {
    const { reading, text } = this;
    const { search } = reading.query;
    const input = h("input", {
      type: "search",
      maxlength: LONGEST_SEARCH,
      value: setting("find"),
      oninput: (event) => change({ find: event.target.value }, "find"),
    });
    const file = address(`${this.path}/logs.txt`, { ...reading.query, search: "" });
    patch(
      this.search,
      h("label.grow", {}, "Search the log", input),
      h("a.button", { href: file, download: true }, "Download the log"),
    );
    const earlier = h(
      "button",
      { type: "button", "aria-disabled": String(reading.goingBack), onclick: () => this.readBack(EARLIER_LINES) },
      search ? "Search earlier lines" : "Load earlier lines",
    );
    const hadTheFocus = this.note.contains(document.activeElement);
    patch(
      this.note,
      h("span.muted", { role: "status" }, reading.problem ? prose(reading.problem) : this.extent()),
      text.start && text.length < MOST_TEXT && earlier,
    );
    if (hadTheFocus && !this.note.contains(document.activeElement)) this.node.focus({ preventScroll: true });
    text.highlight(search);
  }

  extent() {
    const { reading, text } = this;
    if (text.start && text.length >= MOST_TEXT) return "The page holds no more. Download the log for earlier lines.";
    if (reading.query.search) {
      const found = text.length ? plural(text.lines, "matching line") : "No matching line";
      if (reading.goingBack) return `${found} so far. Searching earlier lines…`;
      return text.start ? `${found} so far. Earlier lines have not been searched.` : `${found} in the whole log.`;
    }
    if (text.start) return reading.goingBack ? "Loading earlier lines…" : "There are earlier lines.";
    if (text.length) return "The log is shown from its start.";
    return reading.query.gate ? "No gate has printed anything." : "There is no output here yet.";
  }
}
