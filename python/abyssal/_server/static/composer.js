// The message box. What is typed in it outlasts a reload, and a visit to another conversation.

import { find, formatted, hasTouchKeyboard, isComposing, setText } from "./dom.js";
import { decode, encode, inTab } from "./storage.js";

export class Composer {
  #field = find("#message");
  #button = find("#send");
  // By conversation, with "" for a new one.
  #drafts = new Map(decode(inTab.read("drafts"))?.drafts);
  #id = null;
  #isBusy = false;

  constructor(commands) {
    const send = () => {
      const text = this.#field.value;
      if (this.#isBusy || !text.trim()) return;
      this.#write("");
      commands.ask(text.trimEnd());
    };
    find("#composer").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#isBusy) commands.stop();
      else send();
    });
    // The second click of a double one would stop what the first has sent.
    this.#button.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
    this.#field.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
      // A keyboard on the screen has no other way to add a line.
      if (hasTouchKeyboard() && !event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      send();
    });
    this.#field.addEventListener("input", () => this.#keep());
    find("#thinking").addEventListener("change", ({ target }) => commands.configure({ thinking: target.value }));
    find("#skip").addEventListener("click", () => this.#field.focus());
    addEventListener("resize", () => this.#fit());
  }

  /** Not where that would raise a keyboard over the conversation. */
  focus() {
    if (!hasTouchKeyboard()) this.#field.focus();
  }

  /** Shows the draft of that conversation. */
  open(id) {
    this.#id = id;
    this.#write(this.#drafts.get(id) ?? "");
  }

  /** Takes the draft along, when its conversation gets another id. */
  rename(id) {
    this.#drafts.delete(this.#id);
    this.#id = id;
    this.#keep();
  }

  prepend(text) {
    this.#write([text, this.#field.value].filter(Boolean).join("\n\n"));
    this.#field.focus();
  }

  draw(conversation, contextSize) {
    this.#isBusy = conversation.reply !== null;
    this.#drawButton();
    const thinking = conversation.settings.thinking ?? "auto";
    if (find("#thinking").value !== thinking) find("#thinking").value = thinking;
    const used = conversation.contextInUse;
    find("#context").hidden = !used || !Number.isFinite(contextSize);
    find("#context").title = `${formatted(used)} of the context's ${formatted(contextSize)} tokens are in use`;
    find("#context meter").value = used / contextSize;
    setText(find("#context span"), `${formatted(used)} / ${formatted(contextSize)}`);
  }

  #write(text) {
    this.#field.value = text;
    this.#keep();
  }

  #keep() {
    if (this.#field.value) this.#drafts.set(this.#id, this.#field.value);
    else this.#drafts.delete(this.#id);
    inTab.write("drafts", encode({ drafts: [...this.#drafts] }));
    this.#fit();
    this.#drawButton();
  }

  #fit() {
    this.#field.style.height = "auto";
    this.#field.style.height = `${this.#field.scrollHeight}px`;
  }

  // One button for both, and never `disabled`, so that it keeps the focus.
  #drawButton() {
    this.#button.title = this.#button.ariaLabel = this.#isBusy ? "Stop" : "Send";
    this.#button.ariaDisabled = !this.#isBusy && !this.#field.value.trim();
    const [icon, wanted] = [find("use", this.#button), this.#isBusy ? "#i-stop" : "#i-up"];
    if (icon.getAttribute("href") !== wanted) icon.setAttribute("href", wanted);
  }
}
