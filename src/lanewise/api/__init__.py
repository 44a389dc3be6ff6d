"""The public functions: signatures and docstrings. Each states a call, which `dispatch` runs or hands on."""
