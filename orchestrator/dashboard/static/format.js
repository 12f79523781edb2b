export const whole = (count) => (count == null ? "" : count.toLocaleString("en-US"));
export const plural = (count, thing) => `${whole(count)} ${thing}${count === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");
export const text = (value) => (value === undefined ? "" : typeof value === "string" ? value : JSON.stringify(value));
export const lines = (text) => text.split("\n").flatMap((line) => line.trim() || []);
export const hours = (count) => (count ? (count < 100 ? count.toFixed(1) : whole(Math.round(count))) : "");

export function number(value) {
  if (typeof value !== "number") return value == null ? "" : text(value);
  if (Number.isSafeInteger(value)) return whole(value);
  return Math.abs(value) < 1e-3 || Math.abs(value) >= 1e4 ? value.toExponential(2) : value.toPrecision(4);
}

export const spread = ({ mean, std }) =>
  mean === null ? "not finite" : `${number(mean)}${std === null ? "" : ` ± ${Number(std.toPrecision(2))}`}`;

export function duration(seconds) {
  if (seconds == null) return "";
  if (seconds < 59.5) return `${Math.max(0, seconds).toFixed(seconds > 0 && seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.round(seconds / 60);
  if (minutes < 60) return `${minutes} min`;
  const [days, inDay] = [Math.floor(minutes / 1440), minutes % 1440];
  return days ? `${days} d ${Math.floor(inDay / 60)} h` : `${Math.floor(inDay / 60)} h ${inDay % 60} min`;
}

export const pace = (seconds) =>
  seconds == null ? "" : seconds < 100 ? `${Number(seconds.toPrecision(3))} s` : duration(seconds);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(bytes || 1) / 3));
  return bytes == null
    ? ""
    : `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

const clock = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const toTheMinute = new Intl.DateTimeFormat(undefined, clock);
const toTheSecond = new Intl.DateTimeFormat(undefined, { ...clock, second: "2-digit" });
export const moment = (time) => (time ? toTheSecond.format(new Date(time)) : "");
export const minute = (time) => (time ? toTheMinute.format(new Date(time)) : "");
export const endsAt = (seconds) => toTheMinute.format(Date.now() + seconds * 1000);
export const ago = (time) =>
  Date.now() - new Date(time) < 60_000 ? "just now" : `${duration((Date.now() - new Date(time)) / 1000)} ago`;

/** Never rounds to all or nothing. */
export function percent(share) {
  if (share == null) return "";
  return share > 0 && share < 0.005 ? "<1%" : `${Math.min(share < 1 ? 99 : 100, Math.round(share * 100))}%`;
}
