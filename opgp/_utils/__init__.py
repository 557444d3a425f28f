"""Array checks, module copies and limits on memory."""
