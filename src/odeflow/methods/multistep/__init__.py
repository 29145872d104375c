"""Methods of the Adams family."""
