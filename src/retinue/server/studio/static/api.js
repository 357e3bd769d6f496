// The server. Every URL is relative, since the app may be mounted under a prefix.

import { dialog, h, problem } from "./dom.js";

const TOKEN = `retinue-token ${location.pathname}`;

export class ApiError extends Error {
  /** `status` is 0 if the server did not answer. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const sessionUrl = (id, action = "") => `api/sessions/${encodeURIComponent(id)}${action}`;

const lost = () => {
  throw new ApiError("The server does not answer. Check that retinue serve is running.", 0);
};

/** A whole number too long for a double keeps its digits: it may be an id that someone approves. */
export function parse(text) {
  const exact = (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value;
  return JSON.parse(text, JSON.rawJSON && /\d{16}/.test(text) ? exact : undefined);
}

export const get = async (url, signal) =>
  parse(await (await request(url, { signal })).text().catch(lost));

export const studio = (what, query, signal) =>
  get(`api/studio/${what}?${new URLSearchParams(query)}`, signal);

export const post = (url, body = {}, headers = {}) =>
  request(url, {
    method: "POST",
    body: JSON.stringify(body),
    headers: { "Content-Type": "application/json", ...headers },
  });

export async function request(url, options) {
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
    const response = await fetch(url, { ...options, headers, cache: "no-store" }).catch(lost);
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    const message = body?.error?.message ?? `The server answered ${response.status}.`;
    if (response.status !== 401) throw new ApiError(message, response.status);
    if (token === sessionStorage.getItem(TOKEN)) await askForToken(token !== null);
  }
}

/** The events of a response. EventSource cannot send a token, so they are read from a fetch. */
export async function* events(response, signal) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const hangUp = () => reader.cancel().catch(() => {});
  signal.addEventListener("abort", hangUp); // A browser has only six connections to a server.
  let rest = "";
  let rested = performance.now();
  try {
    for (let chunk; !(chunk = await reader.read().catch(lost)).done;) {
      const lines = chunk.value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const line of lines) {
        if (line.startsWith("data:")) yield parse(line.slice(5));
        if (performance.now() - rested > 8) {
          await sleep(0); // A long replay must leave room for frames and keys.
          rested = performance.now();
        }
      }
    }
  } finally {
    hangUp();
  }
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** A function that runs `load`, and again if called meanwhile, at a pace the server can bear. */
export function paced(load) {
  let [stale, loading] = [false, false];
  return async () => {
    stale = true;
    if (loading) return;
    for (loading = true; stale;) {
      stale = false;
      const began = performance.now();
      await load();
      await sleep(Math.max(250, 4 * (performance.now() - began)));
    }
    loading = false;
  };
}

let asking = null;

function askForToken(refused) {
  asking ??= new Promise((resolve) => {
    // A header takes only these characters.
    const input = h("input", {
      type: "password",
      required: true,
      pattern: "[ -~]+",
      autofocus: true,
    });
    const onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(TOKEN, input.value.trim());
      box.close();
    };
    const box = dialog(
      ".small.insistent",
      "This server needs a token",
      refused && problem("The server refused that token. Check it and try again."),
      h(
        "p.muted",
        "Enter its RETINUE_TOKEN, or the token that you were given. This tab keeps it until it is closed.",
      ),
      h(
        "form.row",
        { onsubmit },
        h("label.field", "Token", input),
        h("button.primary", "Continue"),
      ),
    );
    box.addEventListener("close", () => {
      asking = null;
      resolve();
    });
  });
  return asking;
}
