import { announce, asOf } from "./banner.js";

const SLOW = 3000;
const GIVE_UP = 60_000;

export class ApiError extends Error {
  /** A status of 0 means that no answer came. */
  constructor(status, detail, { problems = [], rejected = {} } = {}) {
    super(detail);
    Object.assign(this, { status, problems, rejected });
  }
}

export const armPath = (arm) => `${campaignPath(arm.campaign)}/arms/${encodeURIComponent(arm.name)}`;
export const campaignPath = (name) => `/campaigns/${encodeURIComponent(name)}`;

export function address(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((item) => [name, item]));
  const text = new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")).toString();
  return `/api/v1${path}${text && "?"}${text}`;
}

const overdue = new Set();

/** A slow answer is announced, and still waited for. */
export async function get(path, query) {
  const timer = setTimeout(() => {
    overdue.add(timer);
    announce("slow", `The service is not answering. ${asOf()} Still waiting; jobs carry on meanwhile.`);
  }, SLOW);
  try {
    return await send(address(path, query), { signal: AbortSignal.timeout(GIVE_UP) });
  } finally {
    clearTimeout(timer);
    if (overdue.delete(timer) && !overdue.size) announce("slow");
  }
}

export function post(path, body = {}) {
  const headers = { "Content-Type": "application/json", "X-Trainonce-Key": localStorage.getItem("key") ?? "" };
  return send(address(path), { method: "POST", headers, body: JSON.stringify(body) });
}

/** A whole number that a double would round keeps its digits, as raw JSON. */
function parse(text) {
  const exact = (_, value, { source }) => (/^-?\d{16,}$/.test(source) ? JSON.rawJSON(source) : value);
  return JSON.parse(text, /[:,[]-?\d{16,}[,\]}]/.test(text) ? exact : undefined);
}

async function send(url, options) {
  let response, body;
  try {
    response = await fetch(url, options);
    body = parse(await response.text());
  } catch {
    if (response?.status >= 500) throw new ApiError(response.status, "The service has failed. Its log says why.");
    throw new ApiError(0, "The service cannot be reached.");
  }
  if (response.status === 401) location.reload(); // which shows the sign-in form
  if (!response.ok) throw new ApiError(response.status, body.detail, body);
  return body;
}
