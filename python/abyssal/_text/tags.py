"""The tokens that frame DeepSeek's prompts. Other families share those around reasoning."""

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
SYSTEM = "<｜System｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
THINK = "<think>"
END_THINK = "</think>"
MARKUP = "｜DSML｜"

# No token: it is appended to an open message, to find its end in the prompt.
OPEN_END = "ABYSSAL_END_OF_OPEN_MESSAGE"
