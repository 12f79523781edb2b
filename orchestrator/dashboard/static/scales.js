// From values to pixels, and where the ticks go.

import { number } from "./format.js";

const [MINUTE, HOUR, DAY] = [60, 3600, 86_400];
const TIME_STEPS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30].concat(
  [1, 2, 5, 10, 30].map((count) => count * MINUTE),
  [1, 2, 3, 6, 12].map((count) => count * HOUR),
  [1, 2, 7, 14, 28, 91].map((count) => count * DAY),
);

/** Without a spread, which has a limit on its length. Null if there is no value. */
export function extent(values) {
  const known = values.filter((value) => value !== null);
  return known.length ? [known.reduce((a, b) => Math.min(a, b)), known.reduce((a, b) => Math.max(a, b))] : null;
}

export function scale([low, high], [from, to], { log = false, pad = 0 } = {}) {
  const [forth, back] = log ? [Math.log10, (power) => 10 ** power] : [(value) => value, (value) => value];
  const room = (forth(high) - forth(low)) * pad || (low === high ? (log ? 0.3 : Math.abs(low) / 2) || 1 : 0);
  const [start, end] = [forth(low) - room, forth(high) + room];
  const place = (value) => from + ((forth(value) - start) / (end - start)) * (to - from);
  const invert = (pixel) => back(start + ((pixel - from) / (to - from)) * (end - start));
  return Object.assign(place, { invert, low: back(start), high: back(end) });
}

function multiples(step, low, high) {
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.max(0, Math.floor(high / step) - first + 1) }, (_, index) => (first + index) * step);
}

/** Each of these returns [value, ...lines of its label] for at most about `most` ticks. */
export function numberTicks({ low, high }, most, least = 0) {
  const rough = Math.max((high - low) / most, least, Number.MIN_VALUE);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((factor) => factor * unit).find((each) => each >= rough);
  return multiples(step, low, high).map((value) => [value, label(value)]);
}

export function logTicks(axis, most) {
  const decades = Math.log10(axis.high / axis.low);
  if (decades < 1) return numberTicks(axis, most);
  const powers = multiples(Math.ceil(decades / most), Math.floor(Math.log10(axis.low)), Math.log10(axis.high));
  const values = powers.flatMap((power) =>
    (decades * 3 <= most ? [1, 2, 5] : [1]).map((factor) => factor * 10 ** power),
  );
  return values.filter((value) => value >= axis.low && value <= axis.high).map((value) => [value, label(value)]);
}

/** A param's own values, as many and as much of each as fit. */
export function paramTicks(axis, most, { ticks, log }) {
  if (!ticks) return (log ? logTicks : numberTicks)(axis, most);
  const shown = ticks.filter((_, index) => index % Math.ceil(ticks.length / (1.3 * most)) === 0);
  const room = Math.floor((11 * most) / shown.length);
  return shown.map(([value, text]) => [value, text.length > room ? `…${text.slice(1 - room)}` : text]);
}

export function timeTicks({ low, high }, most) {
  const step = TIME_STEPS.find((each) => (high - low) / each <= most) ?? Math.ceil((high - low) / most / DAY) * DAY;
  const west = new Date(low * 1000).getTimezoneOffset() * MINUTE;
  const day = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
  const clock = new Intl.DateTimeFormat(undefined, {
    hour: "2-digit",
    minute: "2-digit",
    hourCycle: "h23",
    ...(step < MINUTE && { second: "2-digit" }),
    ...(step < 1 && { fractionalSecondDigits: Math.ceil(-Math.log10(step)) }),
  });
  const times = multiples(step, low - west, high - west).map((time) => time + west);
  const days = times.map((time) => day.format((step < DAY ? time : time + HOUR) * 1000)); // summer time moves midnight
  return times.map((time, index) =>
    step < DAY
      ? [time, clock.format(Math.round(time * 1000)), days[index] !== days[index - 1] && days[index]]
      : [time, days[index]],
  );
}

function label(value) {
  const exact = Number(value.toPrecision(12));
  if (Number.isInteger(exact) && Math.abs(exact) < 1e9) return number(exact + 0);
  return Math.abs(exact) < 1e-2 || Math.abs(exact) >= 1e9 ? exact.toExponential() : String(exact);
}
