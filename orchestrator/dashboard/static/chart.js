// A figure that answers: it names what is under the pointer or the arrow keys, and zooms at a drag.
// The charts are our own because a general library took over two seconds to load and draw.

import { h, patch } from "./dom.js";
import { arrange, drawFigure, heightOf } from "./figure.js";
import { number, whole } from "./format.js";
import { sample } from "./widgets.js";

const LEAST_DRAG = 6;
const KEYS = { ArrowLeft: -1, ArrowRight: 1, PageUp: -50, PageDown: 50, Home: -Infinity, End: Infinity };
const TURNS = { ArrowUp: -1, ArrowDown: 1 };

export class Chart {
  /** `onZoom` gets the x range that the user dragged out, or nothing after a double click. Without it there is no zoom. */
  constructor(label, onZoom) {
    [this.canvas, this.band, this.dot] = [h("div"), h("div.band", { hidden: true }), h("div.dot", { hidden: true })];
    this.tip = h("div.tip", { hidden: true, role: "status" });
    this.legend = h("ul.legend", { "aria-label": "Legend" });
    this.node = h(
      "div.plot",
      {
        tabindex: 0,
        role: "group",
        "aria-label": `${label}. Left and Right read it point by point, and Up and Down go from curve to curve.`,
        onpointerdown: (event) => event.button || this.press(event, onZoom),
        onpointermove: (event) => this.move(event),
        onpointerup: (event) => this.release(event, onZoom),
        onpointercancel: () => this.forget(),
        onpointerleave: (event) => event.pointerType === "touch" || this.forget(),
        onblur: () => this.forget(),
        ondblclick: () => onZoom?.(),
        onkeydown: (event) => (event.key in KEYS || event.key in TURNS) && this.step(event),
      },
      this.canvas,
      this.band,
      this.dot,
      this.tip,
    );
    new ResizeObserver(() => this.node.clientWidth !== this.places?.width && this.draw(this.node.figure)).observe(
      this.node,
    );
  }

  draw(figure) {
    this.node.figure = figure;
    if (!figure) return;
    this.node.style.height = `${figure.height}rem`;
    patch(
      this.legend,
      (figure.legend || []).map((each) => this.entry(each)),
    );
    if (!this.node.clientWidth) return;
    this.places = arrange(figure, this.node.clientWidth, this.node.clientHeight);
    patch(this.canvas, drawFigure(figure, this.places, this.stressed));
  }

  /** Pointing at it fades the other curves. */
  entry(look) {
    const stress = (name) => () => {
      this.stressed = name;
      this.draw(this.node.figure);
    };
    const [on, off] = [stress(look.name), stress(null)];
    const name = look.href ? h("a", { href: look.href, onfocus: on, onblur: off }, look.name) : look.name;
    return h("li", { onpointerenter: on, onpointerleave: off }, sample(look), name);
  }

  at(event) {
    const box = this.node.getBoundingClientRect();
    return [Math.max(this.places.left, Math.min(this.places.right, event.clientX - box.left)), event.clientY - box.top];
  }

  press(event, onZoom) {
    this.move(event);
    if (!onZoom) return;
    [this.anchor] = this.at(event);
    this.node.setPointerCapture(event.pointerId);
  }

  move(event) {
    if (!this.places) return;
    const [left, top] = this.at(event);
    this.band.hidden = this.anchor === undefined || Math.abs(left - this.anchor) < LEAST_DRAG;
    this.band.style = `left: ${Math.min(left, this.anchor ?? 0)}px; width: ${Math.abs(left - (this.anchor ?? 0))}px`;
    const panel = this.places.panels.find((each) => top <= each.bottom);
    this.tell(
      panel && this.band.hidden && (panel.lanes ? this.spanAt(panel, left, top) : this.pointAt(panel, left, top)),
    );
  }

  release(event, onZoom) {
    const [from, to] = [this.anchor, this.at(event)[0]];
    [this.anchor, this.band.hidden] = [undefined, true];
    if (Math.abs(to - from) >= LEAST_DRAG) onZoom([Math.min(from, to), Math.max(from, to)].map(this.places.x.invert));
  }

  forget() {
    [this.anchor, this.band.hidden] = [undefined, true];
    this.tell(null);
  }

  step(event) {
    event.preventDefault();
    const readable = (panel) => (panel.lines ?? []).filter((line) => line.x.length && !line.faint).reverse();
    const all = this.places.panels.flatMap((panel) => readable(panel).map((line) => [panel, line]));
    if (!all.length) return;
    this.turn = ((this.turn ?? 0) + (TURNS[event.key] ?? 0) + all.length) % all.length;
    const [panel, line] = all[this.turn];
    this.index = Math.max(0, Math.min(line.x.length - 1, (this.index ?? line.x.length) + (KEYS[event.key] ?? 0)));
    this.tell(this.pointOf(panel, line, this.index));
  }

  spanAt(panel, left, top) {
    const { x } = this.places;
    const index = Math.round(panel.y.invert(top));
    const span = panel.lanes[index]?.spans.find((each) => x(each.start) - 4 <= left && left <= x(each.end) + 4);
    return span && { left, top: panel.y(index), said: [panel.lanes[index].name, span.said] };
  }

  pointOf(panel, line, index) {
    const real = () => `update ${whole(line.updates[index])}: ${number((line.real ?? line.y)[index] ?? "not finite")}`;
    const smoothed = line.real && line.y[index] !== null && `smoothed: ${number(line.y[index])}`;
    const said = [...(line.say?.(index) ?? [line.name, real()]), smoothed];
    return { left: this.places.x(line.x[index]), top: heightOf(panel, { y: line.y[index] }), said };
  }

  pointAt(panel, left, top) {
    const { x } = this.places;
    const marks = (panel.marks ?? []).map((mark) => ({
      left: x(mark.x),
      top: heightOf(panel, mark),
      said: [mark.said].flat(),
    }));
    const distance = (place) => Math.hypot((place.left - left) * 4, place.top - top);
    const wanted = x.invert(left);
    const near = panel.lines.flatMap((line) => {
      const next = line.x.findLastIndex((value) => value <= wanted) + 1;
      const indexes = line.faint ? [] : Array.from({ length: 12 }, (_, offset) => next - 6 + offset);
      const looked = line.apart ? [...line.x.keys()] : indexes;
      return looked.filter((index) => index in line.x).map((index) => this.pointOf(panel, line, index));
    });
    const inView = near.filter((place) => place.left >= this.places.left && place.left <= this.places.right + 1);
    return (
      marks.find((mark) => Math.hypot(mark.left - left, mark.top - top) < 9) ??
      inView.sort((a, b) => distance(a) - distance(b))[0]
    );
  }

  tell(place) {
    this.tip.hidden = this.dot.hidden = !place;
    if (!place) return;
    patch(
      this.tip,
      place.said.map((line) => line && h("div", {}, line)),
    );
    const left = Math.max(0, Math.min(place.left - this.tip.offsetWidth / 2, this.places.width - this.tip.offsetWidth));
    this.dot.style = `left: ${place.left}px; top: ${place.top}px`;
    this.tip.style = `left: ${left}px; top: ${place.top - this.tip.offsetHeight - 12}px`;
  }
}
