// Streams the model's reply into a conversation's last turn.

import { countTokens, streamChat } from "./api.js";
import { noReply } from "./conversation.js";

// Over less time than this, the network's grouping of tokens would decide the speed.
const SHORTEST_MEASURE_MS = 250;

export class Reply {
  /** Until text comes, the turn keeps any earlier reply, so a retry that fails loses nothing. */
  hasBegun = false;
  #conversation;
  #turn;
  #aborter = new AbortController();
  #askedAt = performance.now();
  #first = null;

  constructor(conversation) {
    this.#conversation = conversation;
    this.#turn = conversation.turns.at(-1);
  }

  stop() {
    this.#aborter.abort();
  }

  async run(onProgress) {
    const [conversation, turn] = [this.#conversation, this.#turn];
    const request = conversation.request();
    Object.assign(conversation, { reply: this, failure: null });
    onProgress();
    try {
      for await (const chunks of streamChat(request, this.#aborter.signal)) {
        chunks.forEach((chunk) => this.#take(chunk));
        if (chunks.some((chunk) => chunk.choices.length)) this.#measure();
        onProgress();
      }
    } catch (failure) {
      if (!this.#aborter.signal.aborted) conversation.failure = failure;
      else turn.ending ??= "stopped";
    }
    conversation.reply = null;
    if (this.hasBegun && turn.ending === "stopped") {
      onProgress();
      // Only a stream's end says how long the prompt was.
      const prompt = await countTokens(request).catch(() => 0);
      if (prompt && turn.ending === "stopped") turn.context = prompt + turn.tokens;
    }
  }

  #take({ choices: [choice], usage }) {
    const turn = this.#turn;
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (!this.hasBegun && (content || reasoning || choice?.finish_reason)) {
      this.hasBegun = true;
      Object.assign(turn, noReply());
    }
    if (!this.hasBegun) return;
    turn.reasoning += reasoning ?? "";
    turn.answer += content ?? "";
    turn.ending = choice?.finish_reason ?? turn.ending;
    turn.tokens += choice?.token_ids?.length ?? 0;
    if (usage) Object.assign(turn, { tokens: usage.completion_tokens, context: usage.total_tokens });
  }

  // From the first token on, which leaves the prompt's time out.
  #measure() {
    if (!this.hasBegun) return;
    const now = { time: performance.now(), tokens: this.#turn.tokens };
    this.#first ??= now;
    const isLongEnough = now.time - this.#first.time >= SHORTEST_MEASURE_MS;
    const start = isLongEnough ? this.#first : { time: this.#askedAt, tokens: 0 };
    this.#turn.speed = (1000 * (now.tokens - start.tokens)) / Math.max(now.time - start.time, 1);
  }
}
