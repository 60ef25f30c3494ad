"""This layer turns text, chats, images, audio and padded batches into prompts, and those into jobs."""
