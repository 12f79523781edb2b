// The part of a log that is on the page. It grows at both ends.

import { h } from "./dom.js";

const KEPT = 400_000; // characters, while its end is followed
const BLOCK = 20_000;
const MOST_MARKS = 5000;
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)?)|[\x00-\x08\x0b\x0c\x0e-\x1f]/g;

/** A progress bar writes over its own line. */
const asOnATerminal = (text) =>
  text
    .replace(ESCAPES, "")
    .split("\n")
    .map((line) => line.slice(line.slice(0, -1).lastIndexOf("\r") + 1))
    .join("\n");

function block({ allocation, job_id: job, start }, text) {
  return { allocation, start, heading: h("b", {}, `Allocation ${allocation}, job ${job}`), text: new Text(text) };
}

export class LogText {
  constructor() {
    this.node = h("pre.log", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "The output" });
    this.clear();
  }

  clear() {
    /** Where to read back from, or null if nothing comes before what is shown. */
    this.start = null;
    [this.blocks, this.kept] = [[], KEPT];
    this.node.replaceChildren();
    this.node.hidden = true;
  }

  get length() {
    return this.blocks.reduce((sum, each) => sum + each.text.length, 0);
  }

  get lines() {
    return this.blocks.reduce((sum, each) => sum + each.text.data.split("\n").length - 1, 0);
  }

  get atTheEnd() {
    return this.node.scrollHeight - this.node.scrollTop - this.node.clientHeight < 40;
  }

  append(piece) {
    if (!piece.text) return;
    const { node, blocks, atTheEnd } = this;
    const last = blocks.at(-1);
    if (last?.allocation === piece.allocation && (last.text.length < BLOCK || !last.text.data.endsWith("\n"))) {
      const open = last.text.data.lastIndexOf("\n") + 1;
      last.text.replaceData(open, last.text.length, asOnATerminal(last.text.data.slice(open) + piece.text));
    } else {
      blocks.push(block(piece, asOnATerminal(piece.text)));
      node.append(blocks.at(-1).heading, blocks.at(-1).text);
    }
    while (atTheEnd && blocks.length > 1 && this.length - blocks[0].text.length > this.kept) {
      const { heading, text } = blocks.shift();
      heading.remove();
      text.remove();
      this.start = blocks[0].start;
    }
    this.arrange();
    if (atTheEnd) node.scrollTop = node.scrollHeight;
  }

  /** What was in sight stays where it was. */
  prepend(piece) {
    this.start = piece.start;
    if (!piece.text) return;
    const { node, blocks } = this;
    const below = node.scrollHeight - node.scrollTop;
    blocks.unshift(block(piece, asOnATerminal(piece.text)));
    node.prepend(blocks[0].heading, blocks[0].text);
    this.kept = this.length + KEPT;
    this.arrange();
    node.scrollTop = node.scrollHeight - below;
  }

  arrange() {
    this.node.hidden = false;
    this.blocks.forEach((each, index, all) => {
      if (each.allocation === all[index - 1]?.allocation) each.heading.remove();
      else if (!each.heading.parentNode) each.text.before(each.heading);
    });
  }

  highlight(search) {
    const ranges = [];
    const pattern = new RegExp(search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu");
    for (const { text } of search ? this.blocks.toReversed() : [])
      for (const { index, 0: found } of text.data.matchAll(pattern)) {
        if (ranges.length === MOST_MARKS) break;
        const [startOffset, endOffset] = [index, index + found.length];
        ranges.push(new StaticRange({ startContainer: text, startOffset, endContainer: text, endOffset }));
      }
    CSS.highlights?.set("found", new Highlight(...ranges));
  }
}
