"""Start llama.cpp's or vLLM's server for a model."""
