"""The attacks on a chat model: static injections, and suffix searches along a route."""
