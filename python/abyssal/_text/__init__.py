"""Between text and tokens, from a checkpoint's data files. Its code is never run."""
