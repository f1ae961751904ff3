// Talking to the server. Every URL is relative, so the app can be mounted anywhere.

const token = new URLSearchParams(location.search).get("token");
const credentials = token ? { authorization: `Bearer ${token}` } : {};
const RETRY_MS = 1000;
// Three heartbeats.
const SILENCE_MS = 45000;

class Problem extends Error {
  // Without a status, the server was not reached.
  constructor({ error, message, seq }, status) {
    super(message);
    Object.assign(this, { name: error, seq, passing: !status || [429, 502, 503, 504].includes(status) });
  }
}

const unreachable = () => new Problem({ error: "Unreachable", message: "the server does not answer" });
const sessionPath = (id, route) => `sessions/${encodeURIComponent(id)}/${route}`;
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function request(path, { query = {}, body, signal } = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const headers = body ? { ...credentials, "content-type": "application/json" } : credentials;
  const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  const response = await fetch(`${path}?${search}`, options).catch(() => Promise.reject(unreachable()));
  if (response.ok) return response;
  const fallback = { error: `HTTP ${response.status}`, message: response.statusText };
  throw new Problem(await response.json().catch(() => fallback), response.status);
}

async function call(path, options = {}) {
  const text = await (await request(path, options)).text().catch(() => Promise.reject(unreachable()));
  return JSON.parse(text, options.reviver);
}

// Hands each frame of one connection to `onFrame`, and always ends with a Problem.
async function readStream(sessionId, after, signal, onOpen, onFrame) {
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
