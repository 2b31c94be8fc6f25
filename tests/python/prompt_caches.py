"""The models and the prompt of the frozen prompt caches in tests/golden."""

import checkpoints
import engines

# Between them, every kind of cache but GQA's, and the draft layer's. By each model's page size.
PROMPT_TOKENS = {"deepseek-v3.2": 130, "deepseek-v4": 258}


def answer(name, model, cache):
    llm = engines.exact(model, disk_cache=cache, draft_tokens=1)
    prompt = checkpoints.random_tokens(PROMPT_TOKENS[name])
    return llm.generate([prompt], 4, ignore_eos=True, logprobs=96, cache_salt="frozen")[0]
