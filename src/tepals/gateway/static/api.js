// The gateway's API, as the page uses it.

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("This gateway needs a valid API key. Enter one in Settings");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The gateway answered ${response.status}`);
}

/** An error's text for the user. fetch's own messages say little, and differ by browser. */
export const describe = (error) => `${error instanceof TypeError ? "The gateway cannot be reached" : error.message}.`;

export const model = async (settings) => (await (await call("v1/models", settings.key)).json()).data[0];

function asMessage({ role, content, images = [] }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: parts.length ? [...parts, { type: "text", text: content }] : content };
}

/** Yields the chunks of an answer. */
export async function* answer(messages, settings, signal) {
  const numbers = ["temperature", "top_p", "max_tokens", "seed"].filter((name) => settings[name] !== "");
  const body = JSON.stringify({
    messages: [...(settings.system ? [{ role: "system", content: settings.system }] : []), ...messages.map(asMessage)],
    stream: true,
    stream_options: { include_route: true },
    ...Object.fromEntries(numbers.map((name) => [name, Number(settings[name])])),
  });
  const response = await call("v1/chat/completions", settings.key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection to the gateway was lost");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const data of events.filter((event) => event.startsWith("data: ")).map((event) => event.slice(6))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
