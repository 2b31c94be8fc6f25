// The list of conversations. On a narrow screen it is a drawer.

import { find, fromTemplate } from "./dom.js";

export class Sidebar {
  #list = find("#conversations");
  #drawn = "";
  #commands;

  constructor(commands) {
    this.#commands = commands;
    find("#new").addEventListener("click", () => commands.open(""));
    find("#open-sidebar").addEventListener("click", () => this.#setOpen(true));
    for (const id of ["#close-sidebar", "#scrim"]) find(id).addEventListener("click", () => this.close());
    // The drawer's button goes when the window widens.
    new ResizeObserver(() => find("#open-sidebar").offsetWidth || this.close()).observe(document.body);
  }

  get isOpen() {
    return find("main").inert;
  }

  close() {
    if (this.isOpen) this.#setOpen(false);
  }

  #setOpen(isOpen) {
    document.body.classList.toggle("drawer", isOpen);
    find("main").inert = find("#skip").inert = find("#open-sidebar").ariaExpanded = isOpen;
    find(isOpen ? "#close-sidebar" : "#open-sidebar").focus();
  }

  draw(conversations, current) {
    const rows = conversations.map((each) => ({ id: each.id, title: each.title, isCurrent: each === current }));
    // Drawing anew would take the focus from whoever is going through the list.
    if (JSON.stringify(rows) === this.#drawn) return;
    this.#drawn = JSON.stringify(rows);
    this.#list.replaceChildren(...rows.map((row) => this.#row(row)));
  }

  #row({ id, title, isCurrent }) {
    const row = fromTemplate("#row");
    const [link, button] = row.children;
    Object.assign(link, { href: `#${id}`, textContent: title, title, ariaCurrent: isCurrent ? "page" : null });
    link.addEventListener("click", (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      this.#commands.open(id);
    });
    button.ariaLabel = `Delete “${title}”`;
    button.addEventListener("click", () => this.#commands.remove(id));
    return row;
  }
}
