"""From a result to a model in use: chatting, exporting to GGUF, and uploading to the hub."""
