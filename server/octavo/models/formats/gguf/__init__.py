"""llama.cpp's files, turned back into the config, tokenizer and tensors of their source."""
