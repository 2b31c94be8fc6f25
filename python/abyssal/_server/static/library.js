// The conversations of this browser. Each has its own record, so tabs meet only in the same one.

import { Conversation, newId } from "./conversation.js";
import { decode, encode, inBrowser } from "./storage.js";

const CHAT = "chat:";

export class Library {
  /** Those whose latest state the browser refused to store. */
  unsaved = new Set();
  /** The ids of records that are damaged, or from a later version. They are never written to. */
  unreadable = new Set();
  #byId = new Map();
  // Each conversation's record as this tab last read or wrote it.
  #seen = new WeakMap();
  #onFork;

  constructor(onFork) {
    this.#onFork = onFork;
    this.refresh();
  }

  get(id) {
    return this.#byId.get(id);
  }

  newestFirst() {
    return [...this.#byId.values()].sort((a, b) => b.updated - a.updated);
  }

  /** Takes up what other tabs have stored, except over text that only this tab has. */
  refresh() {
    for (const id of new Set([...inBrowser.names(CHAT), ...this.#byId.keys()])) {
      const [known, text] = [this.get(id), inBrowser.read(CHAT + id)];
      if (known && (known.reply || this.unsaved.has(known) || this.#seen.get(known) === text)) continue;
      const conversation = known ?? new Conversation({}, id);
      if (conversation.restore(decode(text))) {
        this.#byId.set(id, conversation);
        this.#seen.set(conversation, text);
      } else {
        this.#byId.delete(id);
        if (text !== null) this.unreadable.add(id);
      }
    }
  }

  /** If another tab has changed the record meanwhile, both versions are kept. */
  save(conversation) {
    const stored = inBrowser.read(CHAT + conversation.id);
    const isForked = stored !== null && stored !== this.#seen.get(conversation);
    if (isForked) {
      this.#byId.delete(conversation.id);
      conversation.id = newId();
    }
    this.#byId.set(conversation.id, conversation);
    const text = encode(conversation.record());
    if (inBrowser.write(CHAT + conversation.id, text)) {
      this.#seen.set(conversation, text);
      this.unsaved.delete(conversation);
    } else {
      this.unsaved.add(conversation);
    }
    if (isForked) {
      this.refresh();
      this.#onFork();
    }
  }

  remove(conversation) {
    inBrowser.remove(CHAT + conversation.id);
    this.#byId.delete(conversation.id);
    this.unsaved.delete(conversation);
    for (const each of [...this.unsaved]) this.save(each); // There may be room now.
  }
}
