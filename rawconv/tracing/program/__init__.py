"""Tracing another program: what starts the tracer in each of its processes, and what they report back."""
