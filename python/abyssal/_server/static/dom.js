// What the views share.

export const find = (selector, within = document) => within.querySelector(selector);

export const fromTemplate = (id) => find(id).content.firstElementChild.cloneNode(true);

export const formatted = (number) => number.toLocaleString("en");

export const hasTouchKeyboard = () => matchMedia("(pointer: coarse)").matches;

// Safari ends a composition before it sends the key that ended it, but gives that key this code.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** Strings among the children become text, never markup. */
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Leaves an unchanged text alone, and so any selection in it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** For screen readers. */
export function announce(text) {
  find("#announcer").textContent = text;
}

/** A message with a button for each of `actions`, which maps labels to functions. */
export function callout({ text, detail, actions = {}, isError = false }) {
  const buttons = Object.entries(actions).map(([label, onclick]) =>
    make("button", { className: "outlined", onclick }, label),
  );
  const words = make("p", {}, text, detail ? make("small", {}, detail) : "");
  return make("div", { className: isError ? "callout error" : "callout" }, words, ...buttons);
}

const notices = new Map();

/** Shows one callout for each topic above the conversation. Without content, it removes it. */
export function notify(topic, content) {
  if (content && notices.get(topic)?.text === content.text) return;
  notices.get(topic)?.element.remove();
  notices.delete(topic);
  if (!content) return;
  const element = find("#notices").appendChild(callout(content));
  notices.set(topic, { element, text: content.text });
  return element;
}

export async function copy(text, button) {
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    isCopied = copyBySelection(text);
    button.focus();
  }
  announce((button.dataset.result = isCopied ? "Copied" : "Could not copy"));
  setTimeout(() => delete button.dataset.result, 1500);
}

// Over plain HTTP, only localhost has `navigator.clipboard`.
function copyBySelection(value) {
  const field = make("textarea", { value, readOnly: true, className: "unseen" });
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  return isCopied;
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/markdown" }));
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
