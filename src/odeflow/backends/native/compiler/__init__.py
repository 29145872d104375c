"""From a traced field to C++: frontend.py records it, lower.py makes a row's program, emit.py its text."""
