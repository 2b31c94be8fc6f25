// One conversation: what is stored of it, and what is sent.

const TITLE_LENGTH = 80;

// `crypto.randomUUID` needs HTTPS.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** The part of a turn that the model writes. `ending` is "stop", "length", "stopped" or null. */
export const noReply = () => ({ reasoning: "", answer: "", ending: null, tokens: 0, speed: 0, context: 0 });

function isTurn(turn) {
  const texts = [turn?.question, turn?.reasoning, turn?.answer];
  const numbers = [turn?.tokens, turn?.speed, turn?.context];
  return texts.every((each) => typeof each === "string") && numbers.every(Number.isFinite);
}

export class Conversation {
  turns = [];
  /** The index of the first turn that the model is shown. */
  firstSent = 0;
  updated = 0;
  // These two are not stored.
  /** The `Reply` that is being written. */
  reply = null;
  /** Why the last one failed. */
  failure = null;

  /** `settings` may have `system`, `thinking` and `sampling`. */
  constructor(settings, id = newId()) {
    this.settings = settings;
    this.id = id;
  }

  record() {
    const { updated, settings, firstSent, turns } = this;
    return { updated, settings, firstSent, turns };
  }

  /** Whether the record could be used. */
  restore(record) {
    const { updated, settings, firstSent, turns } = record ?? {};
    if (!settings || !Array.isArray(turns) || !turns.every(isTurn) || !turns[firstSent]) return false;
    Object.assign(this, { updated, settings, firstSent, turns, failure: null });
    return true;
  }

  get title() {
    const start = (this.turns[0]?.question ?? "").trimStart().slice(0, 2 * TITLE_LENGTH);
    return [...start.replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("");
  }

  /** In tokens, after the latest reply that was counted. */
  get contextInUse() {
    return this.turns.findLast((turn) => turn.context)?.context ?? 0;
  }

  get canShorten() {
    return this.firstSent < this.turns.length - 1;
  }

  ask(question) {
    this.turns.push({ question, ...noReply() });
    this.updated = Date.now();
  }

  /** Removes the last turn, and gives its question. */
  takeBack() {
    const { question } = this.turns.pop();
    this.firstSent = Math.max(0, Math.min(this.firstSent, this.turns.length - 1));
    this.failure = null;
    return question;
  }

  /** Leaves the older half out of later requests. */
  shorten() {
    this.firstSent += Math.floor((this.turns.length - this.firstSent) / 2);
  }

  /** The body that asks for the last turn's reply. */
  request() {
    const { system, thinking, sampling } = this.settings;
    const messages = system?.trim() ? [{ role: "system", content: system }] : [];
    for (const turn of this.turns.slice(this.firstSent)) {
      // Many templates refuse two questions in a row, so one with no answer joins the next.
      if (messages.at(-1)?.role === "user") messages.at(-1).content += `\n\n${turn.question}`;
      else messages.push({ role: "user", content: turn.question });
      if (turn.answer && turn !== this.turns.at(-1)) messages.push({ role: "assistant", content: turn.answer });
    }
    return { ...sampling, messages, enable_thinking: { on: true, off: false }[thinking] };
  }

  asMarkdown() {
    const section = (title, text) => (text ? `## ${title}\n\n${text}\n\n` : "");
    const turns = this.turns.map(
      (turn) => section("You", turn.question) + section("Reasoning", turn.reasoning) + section("Answer", turn.answer),
    );
    return section("System prompt", this.settings.system) + turns.join("");
  }
}
