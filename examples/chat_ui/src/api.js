export async function call(path, body) {
  const post = {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(`/api${path}`, body && post);
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export const json = async (path, body) => (await call(path, body)).json();

// The server's errors are JSON with a `message`.
export function wording(error) {
  try {
    return JSON.parse(error.message).message ?? error.message;
  } catch {
    return "The server cannot be reached.";
  }
}
