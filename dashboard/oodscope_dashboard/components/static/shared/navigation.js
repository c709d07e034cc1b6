// Links that open an image in the Explorer's side panel.

import { buildUrl } from "./urls.js";

const INHERITED_QUERY_PARAMETERS = ["model", "seed", "pool"];

/** Build the Explorer's URL for `row` of `set`. `pool` is needed only for a set that is not part of every pool. */
export function buildImagePageUrl({ set, row, pool }) {
  const query = new URLSearchParams();
  for (const [name, value] of new URLSearchParams(location.search)) {
    if (INHERITED_QUERY_PARAMETERS.includes(name)) query.set(name, value);
  }
  if (pool) query.set("pool", pool);
  query.set("set", set);
  query.set("image", row);
  return buildUrl(`/explorer?${query}`);
}

/** Navigate to the Explorer for `image` (see `buildImagePageUrl`), adding exactly one history entry. */
export function openImagePage(image) {
  history.pushState({}, "", buildImagePageUrl(image));
  // Streamlit renders the current URL on this event, as it does after Back.
  dispatchEvent(new PopStateEvent("popstate"));
}
