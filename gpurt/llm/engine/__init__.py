"""The serving engine: continuous batching of many requests on one decoder.

`Engine` repeats one step. The scheduler picks the tokens to compute, a cache manager gives them room in
the KV cache, and a runner executes the graph and samples. docs/internals/engine.md explains the design.
"""
