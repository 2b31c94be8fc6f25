"""Each API's request parser and reply writer. All of them share `exchange` and `service`."""
