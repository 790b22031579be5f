"""What a message can hold: text, images, JSON that fits a schema, and calls of tools."""
