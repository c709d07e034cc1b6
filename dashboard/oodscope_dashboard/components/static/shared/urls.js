// The URLs of the server's pages and routes, which start with the server's base path.

// This module's URL is BASE_PATH/oodscope/modules/HASH/shared/urls.js.
const BASE_PATH = new URL("../../../..", import.meta.url).pathname.slice(0, -1);

/** Return the URL at which the browser reaches `path`, which starts with "/". URLs from Python are already complete. */
export function buildUrl(path) {
  return BASE_PATH + path;
}
