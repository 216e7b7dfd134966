"""Between token ids and text: templates, detokenizing, stop strings, reasoning and tool calls."""
