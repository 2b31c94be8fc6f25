// The browser's storage, which may be full or forbidden. Every record has the format's version.

const VERSION = 1;
// Servers behind one proxy share an origin, and must not share a key.
const PREFIX = `abyssal:${new URL(".", location.href).pathname}:`;

export const encode = (record) => JSON.stringify({ version: VERSION, ...record });

/** Null for what is missing, damaged or of another version. */
export function decode(text) {
  try {
    const { version, ...record } = JSON.parse(text);
    return version === VERSION ? record : null;
  } catch {
    return null;
  }
}

class Area {
  #name;

  constructor(name) {
    this.#name = name;
  }

  // Even to name the storage throws, where it is forbidden.
  #attempt(action, fallback) {
    try {
      return action(window[this.#name]);
    } catch {
      return fallback;
    }
  }

  /** What follows `start` in the names that have it. */
  names(start) {
    const keys = this.#attempt(Object.keys, []).filter((key) => key.startsWith(PREFIX + start));
    return keys.map((key) => key.slice((PREFIX + start).length));
  }

  read(name) {
    return this.#attempt((storage) => storage.getItem(PREFIX + name), null);
  }

  /** Whether it succeeded. */
  write(name, text) {
    return this.#attempt((storage) => (storage.setItem(PREFIX + name, text), true), false);
  }

  remove(name) {
    this.#attempt((storage) => storage.removeItem(PREFIX + name));
  }
}

export const inBrowser = new Area("localStorage");
export const inTab = new Area("sessionStorage");
