"""The reading of text, chats, images, audio and padded batches into prompts, without any weights."""
