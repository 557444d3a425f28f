"""Terms, systems and their factorizations, on plain tensors."""
