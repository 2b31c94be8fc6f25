// Explains a reply that is missing or cut short, and names the ways on.

const FAILURES = {
  lost: "The server can't be reached. Check that it is running, then try again.",
  key: "The server needs its API key.",
  busy: "The server is busy with other requests. Try again in a moment.",
  unavailable: "The server can't answer right now.",
  refused: "The request failed.",
};
const SHORTEN = "Leave out older messages";

export const explain = (failure) => FAILURES[failure.kind] ?? FAILURES.refused;

/** Null, or the content of a callout. `commands` are the page's. */
export function remarkOn(turn, conversation, contextSize, commands) {
  const isLast = turn === conversation.turns.at(-1);
  if (isLast && conversation.reply) return null;
  if (isLast && conversation.failure) return onFailure(turn, conversation, commands);
  const hasText = turn.answer || turn.reasoning;
  if (turn.ending === "stopped") return { text: "Stopped." };
  if (turn.ending === "length" && turn.context >= contextSize) {
    const actions = isLast && conversation.canShorten ? { [SHORTEN]: commands.shorten } : {};
    return { text: "Cut short: the model's context is full.", actions };
  }
  if (turn.ending === "length") return { text: "Cut short by the Max tokens setting." };
  if (turn.ending) return hasText ? null : { text: "The model wrote nothing." };
  if (!isLast) return { text: hasText ? "This reply was interrupted." : "No reply came." };
  return { text: "This reply was interrupted, or is being written in another tab." };
}

function onFailure(turn, { failure, canShorten }, commands) {
  const edit = turn.answer || turn.reasoning ? {} : { "Edit the message": commands.edit };
  const remark = { text: explain(failure), detail: failure.message, isError: true };
  if (failure.kind === "key") return { ...remark, actions: { "Enter the key": commands.unlock } };
  if (failure.kind !== "context") return { ...remark, actions: { "Try again": commands.retry, ...edit } };
  if (!canShorten) return { ...remark, text: "This message is too long for the model's context.", actions: edit };
  const text = "The conversation no longer fits in the model's context. Messages that you leave out stay on this page.";
  return { ...remark, text, actions: { [SHORTEN]: commands.shorten, ...edit } };
}
