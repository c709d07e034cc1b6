/** A cache that evicts its least recently used entry when it exceeds `capacity`. */
export class LruCache {
  #capacity;
  #entries = new Map(); // in order of use, oldest first

  constructor(capacity) {
    this.#capacity = capacity;
  }

  /** Return the value cached under `key`, calling `createValue` on a cache miss. */
  getOrCreate(key, createValue) {
    const value = this.#entries.get(key) ?? createValue();
    this.#entries.delete(key);
    this.#entries.set(key, value);
    if (this.#entries.size > this.#capacity) {
      const [oldestKey] = this.#entries.keys();
      this.#entries.delete(oldestKey);
    }
    return value;
  }
}
