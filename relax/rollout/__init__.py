"""From prompts to scored groups: episodes, filters, the buffer, and evaluation."""
