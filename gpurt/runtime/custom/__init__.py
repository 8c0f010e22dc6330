"""Custom operators in a session: finding their schemas, creating their kernels, and tracing those."""
