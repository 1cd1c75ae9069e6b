"""How a chat model writes its reasoning and tool calls, as its own chat template shows it."""
