// The strip at the top of every page, for trouble with the service.

import { h, patch } from "./dom.js";

const said = { signOut: null, clusters: null, drawing: null, slow: null };
let drawnAt = null;

export const noteDrawn = () => (drawnAt = new Date());
export const asOf = () => (drawnAt ? `This page is as of ${drawnAt.toLocaleTimeString()}.` : "");

/** With no content, it takes back what was said on that topic. */
export function announce(topic, content = null) {
  said[topic] = content;
  const lines = [said.signOut, said.clusters, said.drawing ?? (!said.clusters && said.slow)].filter(Boolean);
  patch(
    document.getElementById("connection"),
    lines.map((line) => h("div", {}, line)),
  );
}
