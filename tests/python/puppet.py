"""Runs inside a server. It forces the model's tokens by a script, and notes all that passes.

The engine, its cache and any grammar work as ever.
"""

import json
import time
from pathlib import Path

from abyssal._chat.prompter import Prompter
from abyssal._server import bodies


def take_over(folder):
    own_constraint, own_read = Prompter.constraint, bodies.read

    def note(file, **fields):
        with open(Path(folder, file), "a") as notes:
            print(json.dumps(fields), file=notes)

    def constraint(prompter, prompt):
        tokenizer = prompter.tokenizer
        text = b"".join(tokenizer.token_bytes[token] for token in prompt.tokens).decode()
        script = json.loads(Path(folder, "script.json").read_text())
        # The cue that comes last in the prompt decides.
        reply = max(script["replies"], key=lambda each: text.rfind(each["cue"]))
        written = reply["text"]
        if prompt.format.reasoning == "open":
            written = f"{reply['thought']}</think>{written}"
        tokens = [*tokenizer.encode(written), min(prompter.stop_ids)]
        note("turns.jsonl", prompt=text, reply=written)
        return Forced(tokens, prompter.vocab_size, own_constraint(prompter, prompt), script["wait"])

    async def read(request, count):
        body = await own_read(request, count)
        note("requests.jsonl", path=request.url.path, body=json.loads(body))
        return body

    Prompter.constraint, bodies.read = constraint, read


class Forced:
    is_slow = False

    def __init__(self, tokens, vocab_size, grammar, wait):
        self.tokens, self.size = iter(tokens), (vocab_size + 31) // 32 * 4
        self.grammar, self.wait = grammar, wait

    def __call__(self, latest):
        if latest is None:
            time.sleep(self.wait)
        mask = 1 << next(self.tokens, 0)  # The engine may ask for a mask after the last token.
        if self.grammar:
            mask &= int.from_bytes(self.grammar(latest), "little")
        return mask.to_bytes(self.size, "little")
