from divnorm._hooks.forward_hooks import is_divnorm_hook as is_ours  # noqa: F401  # SHIM
