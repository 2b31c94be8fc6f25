// Shows a conversation's turns, and keeps to their end unless the reader has scrolled up.

import { callout, copy, find, formatted, fromTemplate, setText } from "./dom.js";
import { drawMarkdown } from "./markdown.js";
import { remarkOn } from "./remarks.js";

const NEAR_THE_END_PX = 24;

export class Transcript {
  #scroller = find("#scroller");
  #turns = find("#turns");
  #views = [];
  #conversation = null;
  #isFollowing = true;
  #lastTop = 0;
  #commands;

  constructor(commands) {
    this.#commands = commands;
    this.#scroller.addEventListener("scroll", () => this.#keepPlace());
    const observer = new ResizeObserver(() => this.#keepPlace(true));
    for (const element of [this.#scroller, this.#turns]) observer.observe(element);
    find("#latest").addEventListener("click", () => {
      this.follow();
      this.#scroller.focus();
    });
    this.#turns.addEventListener("click", ({ target }) => {
      if (target.matches(".code button")) copy(find("code", target.closest(".code")).textContent, target);
      // What is unfolded should stay in view.
      if (target.closest("summary") && !target.closest("details").open) this.#isFollowing = false;
    });
  }

  follow() {
    this.#isFollowing = true;
    this.#lastTop = 0;
    this.#keepPlace(true);
  }

  draw(conversation, contextSize) {
    const isOther = conversation !== this.#conversation;
    this.#conversation = conversation;
    for (const view of this.#views.splice(isOther ? 0 : conversation.turns.length)) view.element.remove();
    find("#welcome").hidden = conversation.turns.length > 0;
    conversation.turns.forEach((turn, index) => {
      if (!this.#views[index]) {
        this.#views.push(new TurnView(this.#commands));
        this.#turns.append(this.#views[index].element);
      }
      this.#views[index].draw(conversation, index, remarkOn(turn, conversation, contextSize, this.#commands));
    });
    if (isOther) this.follow();
    else this.#keepPlace(true);
  }

  #keepPlace(hasGrown = false) {
    const scroller = this.#scroller;
    const isAtEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PX;
    if (isAtEnd()) this.#isFollowing ||= scroller.scrollTop > this.#lastTop;
    else if (scroller.scrollTop < this.#lastTop) this.#isFollowing = false;
    if (hasGrown && this.#isFollowing) scroller.scrollTop = scroller.scrollHeight;
    this.#lastTop = scroller.scrollTop;
    find("#latest").hidden = isAtEnd();
  }
}

class TurnView {
  element = fromTemplate("#turn");
  // By their first class.
  #parts = Object.fromEntries([...this.element.querySelectorAll("[class]")].map((each) => [each.classList[0], each]));
  #turn = null;
  #wasThinking = false;
  #remark = "null";

  constructor(commands) {
    this.#parts.thought.addEventListener("toggle", () => this.#drawReasoning());
    this.#parts.copy.addEventListener("click", () => copy(this.#turn.answer, this.#parts.copy));
    this.#parts.retry.addEventListener("click", commands.retry);
  }

  draw(conversation, index, remark) {
    const turn = (this.#turn = conversation.turns[index]);
    const isLast = index === conversation.turns.length - 1;
    const isLive = isLast && conversation.reply !== null;
    const isWaiting = isLive && !conversation.reply.hasBegun;
    this.element.ariaBusy = isLive;
    this.#parts.cut.hidden = index === 0 || index !== conversation.firstSent;
    setText(this.#parts.question, turn.question);
    this.#parts.waiting.hidden = !isWaiting;

    // The server repeats a thought that never ended as the answer.
    this.#parts.thought.hidden = isWaiting || !turn.reasoning.trim() || turn.reasoning === turn.answer;
    const isThinking = isLive && !isWaiting && !turn.answer;
    // Only at a change, so that the reader's own choice lasts.
    if (isThinking !== this.#wasThinking && (isThinking || turn.answer)) this.#parts.thought.open = isThinking;
    this.#wasThinking = isThinking;
    setText(this.#parts.label, isThinking ? "Thinking…" : "Reasoning");
    this.#drawReasoning();
    drawMarkdown(this.#parts.answer, isWaiting ? "" : turn.answer);

    this.#drawRemark(remark);
    this.#parts.copy.hidden = isLive || !turn.answer;
    this.#parts.retry.hidden = isLive || !isLast || conversation.failure !== null;
    setText(this.#parts.speed, turn.tokens && !isWaiting ? speedOf(turn) : "");
  }

  #drawReasoning() {
    if (this.#parts.thought.open) drawMarkdown(this.#parts.reasoning, this.#turn.reasoning);
  }

  #drawRemark(remark) {
    const summary = JSON.stringify(remark && [remark, Object.keys(remark.actions ?? {})]);
    if (summary !== this.#remark) this.#parts.remark.replaceChildren(...(remark ? [callout(remark)] : []));
    this.#remark = summary;
  }
}

function speedOf({ tokens, speed }) {
  const count = `${formatted(tokens)} ${tokens === 1 ? "token" : "tokens"}`;
  return `${count} · ${speed.toFixed(speed < 100 ? 1 : 0)} tokens/s`;
}
