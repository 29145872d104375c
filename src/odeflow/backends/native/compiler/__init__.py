"""From a traced field to the C++ text of its kernel."""
