"""The tokens that frame DeepSeek's prompts. Other families share those around reasoning."""

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
THINK = "<think>"
END_THINK = "</think>"
MARKUP = "｜DSML｜"
