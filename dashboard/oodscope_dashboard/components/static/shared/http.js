// Requests to the dashboard's routes.

import { buildUrl } from "./urls.js";

// The server sets this header on every response. A response without it comes from a proxy.
const SERVER_HEADER = "x-oodscope";

/** An error response from the dashboard's server. */
export class HttpError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * Fetch `path`, which starts with "/", and return the successful response.
 * Throws `HttpError` if the server refuses the request, and `Error` if the request does not reach the server.
 */
export async function fetchRoute(path, options = {}) {
  let response;
  try {
    response = await fetch(buildUrl(path), options);
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new Error("The server is not responding.", { cause: error });
  }
  if (!response.headers.has(SERVER_HEADER)) {
    throw new Error(`The server is not responding. A proxy answered with HTTP status ${response.status}.`);
  }
  if (!response.ok) {
    const message = await response.text();
    throw new HttpError(message || `The request failed with HTTP status ${response.status}.`, response.status);
  }
  return response;
}

/** POST `body` as JSON to `/oodscope/<route>` and return the parsed response. Throws as `fetchRoute` does. */
export async function postJson(route, body) {
  const response = await fetchRoute(`/oodscope/${route}`, { method: "POST", body: JSON.stringify(body) });
  return response.json();
}
