// Calls to the server. Whatever goes wrong becomes a Failure, with a message for people.

const TIMEOUT_MS = 5000;

export class Failure extends Error {
  /** `kind` is "key", "refused" (by Octavo), "proxy" or "network". */
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

export const CHAT_URL = new URL("v1/chat/completions", location).href;
export const apiKey = { value: "" };

async function reach(url, body, signal = AbortSignal.timeout(TIMEOUT_MS)) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(apiKey.value));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  try {
    return await fetch(url, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  } catch {
    throw new Failure("network", "The server cannot be reached.");
  }
}

const jsonOf = (response) => response.json().catch(() => null);

const fromProxy = ({ status, statusText }) =>
  new Failure("proxy", `A proxy answered ${`${status} ${statusText}`.trim()} in the server's place.`);

async function call(url, body, signal) {
  const response = await reach(url, body, signal);
  if (response.ok) return response;
  const message = (await jsonOf(response))?.error?.message;
  if (!message) throw fromProxy(response);
  throw new Failure(response.status === 401 ? "key" : "refused", message);
}

export async function health() {
  const response = await reach("health");
  const report = await jsonOf(response);
  if (typeof report?.status !== "string") throw fromProxy(response);
  return report;
}

export async function chatModels() {
  const { data } = await (await call("v1/models")).json();
  return data.filter((card) => card.task === "generate");
}

/** Each of the server's gauges, as a value for each model. */
export async function gauges() {
  const text = await (await call("metrics")).text();
  const values = (name) => [...text.matchAll(new RegExp(`^vllm:${name}\\{.* (\\S+)$`, "gm"))].map(([, value]) => +value);
  return {
    running: values("num_requests_running"),
    waiting: values("num_requests_waiting"),
    cacheUsage: values("kv_cache_usage_perc"),
  };
}

/** Null for a text that is too large to format. */
export async function markdownToHtml(text) {
  return (await (await call("page/markdown", { text })).json()).html;
}

export async function* chatChunks(body, signal) {
  const response = await call(CHAT_URL, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read().catch(() => ({ done: true }))).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Failure("refused", chunk.error.message);
      yield chunk;
    }
  }
  throw new Failure("network", "The connection to the server was lost.");
}

export function curlCommand(body) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl -N ${quote(CHAT_URL)}`,
    "-H 'Content-Type: application/json'",
    ...(apiKey.value ? ['-H "Authorization: Bearer $OCTAVO_API_KEY"'] : []),
    `-d ${quote(JSON.stringify(body))}`,
  ].join(" \\\n  ");
}
