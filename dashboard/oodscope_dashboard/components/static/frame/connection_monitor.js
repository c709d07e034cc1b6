// A banner that appears when the server has stopped or restarted.

import { createElement } from "../shared/dom.js";
import { fetchRoute } from "../shared/http.js";

const POLL_INTERVAL_MS = 2000;
const HTTP_OK = 200;
const UNREACHABLE_MESSAGE =
  "The oodscope server is not responding. If it has stopped, restart it and open the link that it prints.";
const EXPIRED_TOKEN_MESSAGE =
  "oodscope was restarted, so this link's token has expired. Open the new link that it printed.";

/** Return the HTTP status of an authenticated route, or null if the server is unreachable. */
async function fetchServerStatus() {
  const isWebSocketConnected = document.querySelector('[data-test-connection-state="CONNECTED"]') !== null;
  if (isWebSocketConnected) return HTTP_OK;
  try {
    const response = await fetchRoute("/_stcore/host-config");
    return response.status;
  } catch (error) {
    return error.status ?? null;
  }
}

/** Poll the server, and display a banner while it is unreachable or rejects this tab's token. */
export function monitorConnection() {
  const banner = createElement("div", { className: "connection-banner", role: "alert", hidden: true });
  document.body.append(banner);
  setInterval(async () => {
    const status = await fetchServerStatus();
    banner.hidden = status === HTTP_OK;
    banner.textContent = status === null ? UNREACHABLE_MESSAGE : EXPIRED_TOKEN_MESSAGE;
  }, POLL_INTERVAL_MS);
}
