// Requests to the Explorer's routes.

import { fetchRoute } from "../shared/http.js";
import { LruCache } from "../shared/lru_cache.js";

const CACHED_RESPONSE_COUNT = 12;
const CACHED_PLOT_COUNT = 3;

/** Decode `text` from base64 to bytes. */
export function decodeBase64(text) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  return bytes;
}

/** Return the promise in `cache` under `key`, calling `createPromise` if there is none or if it was rejected. */
function getCachedPromise(cache, key, createPromise) {
  const entry = cache.getOrCreate(key, () => ({ promise: null }));
  entry.promise ??= createPromise().catch((error) => {
    entry.promise = null;
    throw error;
  });
  return entry.promise;
}

/** Sends requests about the table that `settings` identifies. */
export class ExplorerClient {
  /** The fields of the server's `ExplorerRequest`. */
  settings = null;
  #responses = new LruCache(CACHED_RESPONSE_COUNT);
  #plots = new LruCache(CACHED_PLOT_COUNT);

  /** Return the `Response` of `route` to the current settings and `fields`. */
  post(route, fields = {}) {
    const body = JSON.stringify({ ...this.settings, ...fields });
    return fetchRoute(`/oodscope/explorer/${route}`, { method: "POST", body });
  }

  async fetchJson(route, fields) {
    const response = await this.post(route, fields);
    return response.json();
  }

  /** Like `fetchJson`, but equal requests share one result. */
  fetchCachedJson(route, fields) {
    const key = JSON.stringify([route, this.settings, fields]);
    return getCachedPromise(this.#responses, key, () => this.fetchJson(route, fields));
  }

  /** Return the interleaved x and y of each image in `plot`. */
  fetchPoints(plot) {
    const { snapshot_id: snapshotId, pool, model, seed } = this.settings;
    // Percentiles depend on the page's model, whereas a UMAP plot names its own.
    const key = JSON.stringify([snapshotId, pool, { model, seed, ...plot }]);
    return getCachedPromise(this.#plots, key, async () => {
      const response = await this.post("points", { plot });
      return new Float32Array(await response.arrayBuffer());
    });
  }

  /** Forget the cached responses that depend on verdicts. */
  clearResponses() {
    this.#responses = new LruCache(CACHED_RESPONSE_COUNT);
  }
}
