export class ApiError extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const armPath = (arm) => `${campaignPath(arm.campaign)}/arms/${encodeURIComponent(arm.name)}`;
export const campaignPath = (name) => `/campaigns/${encodeURIComponent(name)}`;

export function address(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((item) => [name, item]));
  const text = new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")).toString();
  return `/api/v1${path}${text && "?"}${text}`;
}

export const get = (path, query) => send(address(path, query), { signal: AbortSignal.timeout(30_000) });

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
    throw new ApiError(0, "The service cannot be reached.");
  }
  if (response.status === 401) location.reload(); // which shows the sign-in form
  if (!response.ok) throw new ApiError(response.status, body.detail);
  return body;
}
