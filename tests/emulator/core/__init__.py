"""The C++ core, which runs assembled PTX, and its Python bindings."""
