// The dialogs for the settings and for the API key.

import { fetchModel, hasKey, setKey } from "./api.js";
import { find } from "./dom.js";
import { explain } from "./remarks.js";

/** Each valid change goes to `onChange` at once, so that no way of closing loses it. */
export function editSettings({ system = "", sampling = {} }, onChange) {
  const form = find("#settings form");
  const numbers = [...form.querySelectorAll("[type=number]")];
  form.elements.system.value = system;
  for (const field of numbers) field.value = sampling[field.name] ?? "";
  form.oninput = () => {
    const given = numbers.filter((field) => field.value && field.validity.valid);
    const entries = given.map((field) => [field.name, field.valueAsNumber]);
    onChange({ system: form.elements.system.value, sampling: Object.fromEntries(entries) });
  };
  find("#reset").onclick = () => {
    for (const field of numbers) field.value = "";
    form.oninput();
  };
  find("#forget-key").hidden = !hasKey();
  find("#forget-key").onclick = () => {
    setKey("");
    find("#settings").close();
  };
  find("#settings").showModal();
}

/** Gives the model once the server has accepted a key, or null if the user gives up. */
export function askForKey() {
  const [dialog, form, problem] = [find("#key"), find("#key form"), find("#key-problem")];
  const { key, remember, cancel } = form.elements;
  let model = null;
  form.reset();
  problem.textContent = hasKey() ? "The server no longer accepts the key that it was given." : "";
  cancel.onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    const offered = key.value.trim();
    problem.textContent = "";
    try {
      model = await fetchModel(offered);
      setKey(offered, remember.checked);
      dialog.close();
    } catch (failure) {
      problem.textContent = failure.kind === "key" ? "That key is wrong." : explain(failure);
      key.select();
    }
  };
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(model), { once: true });
  });
}
