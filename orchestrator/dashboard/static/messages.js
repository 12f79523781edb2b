// The service's messages, as a page says them.

import { h } from "./dom.js";

/** Our messages put commands between backticks. */
export const prose = (text) =>
  (text ?? "").split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
