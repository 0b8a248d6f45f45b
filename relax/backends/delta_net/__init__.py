"""The gated delta net of Qwen3.5 and Qwen3-Next, for both trainers and the torch engine."""
