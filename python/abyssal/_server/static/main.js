// Joins the conversations, the server and the views.

import { fetchModel } from "./api.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { askForKey, editSettings } from "./dialogs.js";
import { announce, download, find, formatted, isComposing, notify, setText } from "./dom.js";
import { Library } from "./library.js";
import { explain, remarkOn } from "./remarks.js";
import { Reply } from "./reply.js";
import { Sidebar } from "./sidebar.js";
import { decode, encode, inBrowser } from "./storage.js";
import { Transcript } from "./transcript.js";

const SAVE_MS = 1000;
const FRAME_MS = 30;

let model = { name: "abyssal", context: Infinity };
let current = null;
let defaults = decode(inBrowser.read("settings")) ?? {};

const commands = {
  ask(question) {
    current.ask(question);
    save(current);
    commands.retry();
  },
  retry() {
    composer.focus();
    transcript.follow();
    if (!current.reply) generate(current);
  },
  stop() {
    current.reply?.stop();
  },
  shorten() {
    current.shorten();
    commands.retry();
  },
  edit() {
    const question = current.takeBack();
    if (current.turns.length) save(current);
    else library.remove(current);
    composer.prepend(question);
    showAddress();
    draw();
  },
  configure(changes) {
    defaults = current.settings = { ...current.settings, ...changes };
    inBrowser.write("settings", encode(defaults));
    save(current);
    draw();
  },
  open(id) {
    if (id !== idInAddress()) history.pushState(null, "", addressOf(id));
    sidebar.close();
    openAddress();
    composer.focus();
  },
  remove(id) {
    const conversation = library.get(id);
    conversation.reply?.stop();
    library.remove(conversation);
    if (conversation === current) openAddress();
    sidebar.close();
    draw();
    const undo = () => {
      library.save(conversation);
      commands.open(conversation.id);
    };
    find("button", tell(`Deleted “${conversation.title}”.`, { Undo: undo })).focus();
  },
  async unlock() {
    const accepted = await askForKey();
    if (accepted) showModel(accepted);
    else notify("server", { text: explain({ kind: "key" }), actions: { "Enter the key": commands.unlock } });
    if (accepted && current.failure?.kind === "key") commands.retry();
  },
};

const transcript = new Transcript(commands);
const sidebar = new Sidebar(commands);
const composer = new Composer(commands);
const library = new Library(() => {
  showAddress();
  tell("Another tab changed this conversation too. Both versions are in the list.");
});

const idInAddress = () => location.hash.slice(1);
const addressOf = (id) => location.pathname + location.search + (id && `#${id}`);
const isListed = (conversation) => library.get(conversation.id) === conversation;

function openAddress() {
  current = library.get(idInAddress()) ?? new Conversation(defaults);
  composer.open(isListed(current) ? current.id : "");
  showAddress();
  notify("event");
  draw();
}

function showAddress() {
  const id = isListed(current) ? current.id : "";
  if (id === idInAddress()) return;
  history.replaceState(null, "", addressOf(id));
  composer.rename(id);
}

/** Shows a notice that can be dismissed. */
function tell(text, actions = {}) {
  const dismiss = () => {
    notify("event");
    composer.focus();
  };
  notify("event");
  return notify("event", { text, actions: { ...actions, Dismiss: dismiss } });
}

function save(conversation) {
  if (conversation.turns.length) library.save(conversation);
  showAddress();
}

async function generate(conversation) {
  // One that was deleted meanwhile stays so.
  const keep = () => isListed(conversation) && save(conversation);
  const saver = setInterval(keep, SAVE_MS);
  announce("");
  const finished = new Reply(conversation).run(drawSoon);
  draw();
  await finished;
  clearInterval(saver);
  keep();
  draw();
  if (conversation !== current || conversation.reply || !conversation.turns.length) return;
  const turn = conversation.turns.at(-1);
  announce(remarkOn(turn, conversation, model.context, commands)?.text ?? "The reply is complete.");
  if (conversation.failure?.kind === "key") commands.unlock();
  // The server may have come back, or with another model.
  else if (conversation.failure?.kind !== "lost") fetchModel().then(showModel, () => {});
}

async function connect() {
  notify("server");
  try {
    showModel(await fetchModel());
  } catch (failure) {
    const notice = { text: explain(failure), detail: failure.message, isError: true };
    if (failure.kind === "key") commands.unlock();
    else notify("server", { ...notice, actions: { Reconnect: connect } });
  }
}

function showModel(served) {
  model = served;
  notify("server");
  setText(find("#model"), model.name);
  setText(find("#about"), `${model.name} is ready, with a context of ${formatted(model.context)} tokens.`);
  draw();
}

function draw() {
  document.title = current.title ? `${current.title} · abyssal` : "abyssal";
  find("#download").hidden = !current.turns.length;
  find("#open-settings").classList.toggle("changed", hasOwnSettings(current.settings));
  sidebar.draw(library.newestFirst(), current);
  composer.draw(current, model.context);
  transcript.draw(current, model.context);
  notify("storage", library.unsaved.size > 0 && {
    text: "This browser's storage is full or switched off, so the latest messages will be lost with this tab.",
    detail: "Download them, or delete other conversations to make room.",
    actions: { Download: () => downloadAll([...library.unsaved]) },
    isError: true,
  });
}

const hasOwnSettings = ({ system, sampling = {} }) => Boolean(system?.trim() || Object.keys(sampling).length);

let isDrawDue = false;
let drawMs = 0;

// However long the reply, drawing takes at most a quarter of the time.
function drawSoon() {
  if (isDrawDue) return;
  isDrawDue = true;
  setTimeout(() => {
    isDrawDue = false;
    const start = performance.now();
    draw();
    drawMs = performance.now() - start;
  }, Math.max(FRAME_MS, 3 * drawMs));
}

function downloadAll(conversations) {
  const texts = conversations.map((each) => `# ${each.title}\n\n${each.asMarkdown()}`);
  download(`${conversations[0].title.slice(0, 40)}.md`, texts.join(""));
}

function takeUpOtherTabs() {
  const wasListed = isListed(current);
  library.refresh();
  if (wasListed && !isListed(current)) {
    tell("Another tab deleted this conversation.", {
      "Keep it": () => {
        save(current);
        commands.open(current.id);
      },
    });
  }
  drawSoon();
}

function saveOpenReplies() {
  for (const each of library.newestFirst()) if (each.reply) save(each);
}

find("#download").addEventListener("click", () => downloadAll([current]));
find("#open-settings").addEventListener("click", () => editSettings(current.settings, commands.configure));
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || isComposing(event) || find("dialog[open]")) return;
  if (sidebar.isOpen) sidebar.close();
  else commands.stop();
});
addEventListener("popstate", openAddress);
addEventListener("storage", takeUpOtherTabs);
addEventListener("pagehide", saveOpenReplies);
addEventListener("beforeunload", (event) => {
  saveOpenReplies();
  if (library.unsaved.size) event.preventDefault();
});

openAddress();
if (library.unreadable.size) {
  tell("Some stored conversations are damaged or from a later version. They are not listed, and are left as they are.");
}
composer.focus();
connect();
