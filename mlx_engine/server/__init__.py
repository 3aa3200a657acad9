"""The HTTP server. `exchange` answers every generating request; each protocol's folder only translates."""
