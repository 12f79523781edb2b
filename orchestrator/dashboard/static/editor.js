// A text area with line numbers, on which lines can be marked as wrong.

import { h, patch } from "./dom.js";

export class Editor {
  constructor(attributes) {
    this.wrong = new Set();
    this.numbers = h("div");
    this.area = h("textarea", {
      ...attributes,
      wrap: "off",
      spellcheck: "false",
      oninput: () => this.mark([]),
      onscroll: () => this.draw(),
    });
    this.node = h("div.editor", {}, h("div.numbers", { "aria-hidden": "true" }, this.numbers), this.area);
    new ResizeObserver(() => this.draw()).observe(this.area);
  }

  get lineHeight() {
    return parseFloat(getComputedStyle(this.area).lineHeight) || 20;
  }

  mark(lines) {
    this.wrong = new Set(lines);
    this.area.setAttribute("aria-invalid", lines.length > 0);
    if (lines.length) this.reveal(lines[0]);
    this.draw();
  }

  select(line) {
    const lines = this.area.value.split("\n");
    const start = lines.slice(0, line - 1).reduce((length, each) => length + each.length + 1, 0);
    this.area.focus();
    this.area.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
    this.reveal(line);
  }

  reveal(line) {
    this.area.scrollTop = line * this.lineHeight - this.area.clientHeight / 2;
  }

  /** Only the numbers in sight, so that a long file costs no more than a short one. */
  draw() {
    const { area, lineHeight } = this;
    const above = Math.floor(area.scrollTop / lineHeight);
    const length = Math.min(area.value.split("\n").length - above, Math.ceil(area.clientHeight / lineHeight) + 1);
    const number = (line) => h("div", { class: this.wrong.has(line) ? "wrong" : "" }, line);
    patch(
      this.numbers,
      Array.from({ length }, (_, index) => number(above + index + 1)),
    );
    this.numbers.style.translate = `0 ${above * lineHeight - area.scrollTop}px`;
  }
}
