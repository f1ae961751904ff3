// Talking to the server. Every URL is relative, so the app can be mounted anywhere.

const token = new URLSearchParams(location.search).get("token");
const credentials = token ? { authorization: `Bearer ${token}` } : {};
// Three heartbeats.
const SILENCE_MS = 45000;

export class Problem extends Error {
  // Without a status, the server was not reached.
  constructor({ error, message, seq }, status) {
    super(message);
    Object.assign(this, { name: error, seq, passing: !status || [429, 502, 503, 504].includes(status) });
  }
}

// By an error's name, what a person reads in place of its message.
const WORDS = {
  SessionNotFoundError: "No such session. It will show here if it is created.",
  SessionDeletedError: "This session was deleted.",
  SessionExistsError: "That id is taken. Choose another.",
};

export function inWords({ name, message }) {
  return WORDS[name] ?? `${message.charAt(0).toUpperCase()}${message.slice(1)}.`;
}

const unreachable = () => new Problem({ error: "Unreachable", message: "the server does not answer" });
export const sessionPath = (id, route) => `sessions/${encodeURIComponent(id)}/${route}`;
export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// `body` is JSON already, if it is a string.
export async function request(path, { query = {}, body, signal } = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const headers = body ? { ...credentials, "content-type": "application/json" } : credentials;
  const json = typeof body === "string" ? body : JSON.stringify(body);
  const options = { method: body ? "POST" : "GET", headers, body: json, signal };
  const response = await fetch(`${path}?${search}`, options).catch(() => Promise.reject(unreachable()));
  if (response.ok) {
    dispatchEvent(new Event("reached"));
    return response;
  }
  const fallback = { error: `HTTP ${response.status}`, message: response.statusText };
  throw new Problem(await response.json().catch(() => fallback), response.status);
}

export async function call(path, options = {}) {
  const text = await (await request(path, options)).text().catch(() => Promise.reject(unreachable()));
  return JSON.parse(text);
}

// Hands each frame of one connection to `onFrame`, and always ends with a Problem.
export async function readStream(sessionId, after, signal, onOpen, onFrame) {
  const silence = new AbortController();
  let timer = setTimeout(() => silence.abort(), SILENCE_MS);
  try {
    const response = await request(sessionPath(sessionId, "events"), {
      query: { after },
      signal: AbortSignal.any([signal, silence.signal]),
    });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    onOpen();
    let [unfinished, name] = ["", ""];
    for (;;) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done || signal.aborted) throw unreachable();
      clearTimeout(timer);
      timer = setTimeout(() => silence.abort(), SILENCE_MS);
      const lines = value.split("\n");
      lines[0] = unfinished + lines[0];
      unfinished = lines.pop();
      for (const line of lines) {
        if (line === "") name = "";
        else if (line.startsWith("event: ")) name = line.slice(7);
        else if (line.startsWith("data: ")) {
          const data = JSON.parse(line.slice(6));
          if (name === "failure") throw new Problem(data, 500);
          if (name === "unavailable") throw new Problem(data, 503);
          onFrame(data);
        }
      }
    }
  } finally {
    clearTimeout(timer);
    silence.abort();
  }
}
