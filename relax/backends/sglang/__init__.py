"""The SGLang engine. `launch`, `loader` and `cpu_shim` run inside the server, in its own interpreter."""
