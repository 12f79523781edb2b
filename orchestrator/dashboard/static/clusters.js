// The clusters that the service reaches over SSH, and the banner for those that it cannot reach just now.

import { get } from "./api.js";
import { announce } from "./banner.js";
import { h } from "./dom.js";
import { ago } from "./format.js";
import { prose } from "./messages.js";

let known = null;

export const clusters = () => known ?? [];

/** A service that has none is asked only once. */
export async function checkClusters() {
  if (known?.length === 0) return;
  known = await get("/clusters");
  const line = ({ problem, seen_at: seen }) =>
    h(
      "div",
      {},
      prose(problem),
      seen ? ` Its arms are shown as they were ${ago(seen)}.` : " Nothing is known of its arms.",
      " Trying again; jobs carry on meanwhile.",
    );
  const lines = known.filter((each) => each.problem).map(line);
  announce("clusters", lines.length > 0 && lines);
}

/** Where an arm is, and how old the news of it is if that cluster is out of reach. */
export const placeOf = (arm) => [
  arm.cluster,
  arm.moving_to && ` → ${arm.moving_to}`,
  arm.as_of && h("small.muted.under", {}, `seen ${ago(arm.as_of)}`),
];

export const clusterColumn = (arms) => (arms.some((arm) => arm.cluster) ? [{ title: "Cluster", cell: placeOf }] : []);
